"""Fetches weights from their publishers, once. What is in the cache needs no network."""

import gzip
import hashlib
import re
import shlex
import shutil
import sys
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import requests
import tenacity

from hvd_detect.distributed.launch import read_launch
from hvd_detect.errors import InputError, StoppedError
from hvd_detect.system import console
from hvd_detect.system.cache import cache_folder
from hvd_detect.system.output_files import drafting
from hvd_detect.system.progress_bar import progress_bar

ARCHIVES = (".tar.gz", ".tgz", ".tar")

_TIMEOUT_SECONDS = 30
_CHUNK = 2**20
_ATTEMPTS = 4
_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
_PROXY_ADVICE = "If a proxy or the network asks you to sign in, do that first."


class UnavailableError(InputError):
    """The weights are not in the cache, and their publisher did not supply them."""


class _DamagedArchiveError(Exception):
    """An archive was cut short or changed on its way."""


def is_hub_name(source: str) -> bool:
    """Whether that looks like a model on Hugging Face, OWNER/NAME, and not like a file."""
    is_file_name = source.endswith((".safetensors", ".pth", ".pt", ".bin"))
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)) and not is_file_name


def from_hub(repository: str, file: str, name: str) -> Path:
    """Returns a file of a model on Hugging Face, from the cache if it is there.

    name: what `hvd_detect.download` takes for this model, which an error advises to run.
    """
    import huggingface_hub as hub

    cached = hub.try_to_load_from_cache(repository, file)
    if isinstance(cached, str):
        return Path(cached)
    # The client's notices redraw one line, which a launcher's tags garble.
    hub.logging.set_verbosity_error()
    bar: Any = partial(progress_bar, read_launch().size == 1)
    with _downloading(name, "Hugging Face"):
        checksum = _published_checksum(repository, file)
        # The client may answer with damaged bytes that it kept, until it is told to download anew.
        for anew in (False, True):
            path = Path(hub.hf_hub_download(repository, file, force_download=anew, tqdm_class=bar))
            if _has_checksum(path, checksum):
                return path
            path.unlink()
        raise ValueError(f"{file} arrived with another checksum")


def _published_checksum(repository: str, file: str) -> str:
    """Returns the SHA-256 that Hugging Face gives as a large file's ETag, or else nothing."""
    import huggingface_hub as hub

    etag = hub.get_hf_file_metadata(hub.hf_hub_url(repository, file), retry_on_errors=True).etag
    if etag and re.fullmatch("[0-9a-f]{64}", etag):
        return etag
    return ""


def from_url(url: str, name: str, checksum: str = "") -> Path:
    """Returns the file at that address, from the cache if it is there.

    name: what `hvd_detect.download` takes for this file, which an error advises to run.
    checksum: the start of its SHA-256, if one is published.
    """
    with _downloading(name, url):
        path = cache_folder("weights") / url.rpartition("/")[2]
        if path.exists() and not _is_false_archive(path):
            return path
        with drafting(path) as draft:
            _transfer(url, draft)
            if not _has_checksum(draft, checksum):
                raise ValueError("it arrived with another checksum")
    return path


def _is_transient(error: BaseException) -> bool:
    """Whether another attempt could fare better."""
    if isinstance(error, requests.HTTPError):
        return error.response is not None and error.response.status_code in _BUSY_STATUSES
    return isinstance(error, requests.RequestException | _DamagedArchiveError)


def _announce_retry(state: tenacity.RetryCallState) -> None:
    error = state.outcome.exception() if state.outcome else None
    console.warn(f"the download failed: {_cause(error)}\nTrying again.")


@tenacity.retry(
    retry=tenacity.retry_if_exception(_is_transient),
    stop=tenacity.stop_after_attempt(_ATTEMPTS),
    wait=tenacity.wait_exponential(),
    before_sleep=_announce_retry,
    reraise=True,
)
def _transfer(url: str, draft: Path) -> None:
    with requests.get(url, stream=True, timeout=_TIMEOUT_SECONDS) as reply:
        reply.raise_for_status()
        size = int(reply.headers.get("Content-Length", 0))
        is_alone = read_launch().size == 1
        bar = progress_bar(is_alone, desc=draft.name, total=size, unit="B", unit_scale=True)
        with bar, draft.open("wb") as file:
            for chunk in reply.iter_content(_CHUNK):
                bar.update(file.write(chunk))
    if _first_bytes(draft).lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise ValueError(f"a web page arrived in its place. {_PROXY_ADVICE}")
    if _is_false_archive(draft):
        raise ValueError(f"what arrived is no tar archive. {_PROXY_ADVICE}")
    if _is_gzip(draft):
        _check_gzip(draft)


def _is_false_archive(path: Path) -> bool:
    """Whether the file is named as an archive, but does not begin as one."""
    return path.name.endswith(ARCHIVES) and not (_is_gzip(path) or tarfile.is_tarfile(path))


def _is_gzip(path: Path) -> bool:
    return _first_bytes(path).startswith(b"\x1f\x8b")


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(256)


def _check_gzip(path: Path) -> None:
    """Reads the file to its end, where gzip keeps a checksum. The zoo publishes no other."""
    try:
        with gzip.open(path) as content:
            while content.read(_CHUNK):
                pass
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise _DamagedArchiveError(f"the archive arrived damaged ({error})") from error


def unpacked(archive: Path) -> Path:
    """Unpacks a tar file into the cache, once, and returns the folder with its contents."""
    try:
        folder = cache_folder("unpacked") / _sha256(archive)[:16]
        if not folder.exists():
            _unpack_atomically(archive, folder)
    except (OSError, EOFError, tarfile.TarError) as error:
        cause = str(error).partition("\n")[0].rstrip(":")
        raise InputError(
            f"{archive} cannot be unpacked: {cause}. If it is cut short, fetch it anew."
        ) from error
    inside = [each for each in folder.iterdir() if not each.name.startswith(".")]
    if len(inside) == 1 and inside[0].is_dir():
        return inside[0]
    return folder


def _unpack_atomically(archive: Path, folder: Path) -> None:
    try:
        with drafting(folder) as draft:
            _unpack(archive, draft)
    except OSError:
        # Another job may have been quicker, and a folder that holds files cannot be replaced.
        if not folder.exists():
            raise


def _unpack(archive: Path, folder: Path) -> None:
    """Writes only plain files, and only into the folder.

    tarfile's own filter does that too, but only from Python 3.11.4 on.
    """
    folder.mkdir()
    with tarfile.open(archive) as members:
        for member in members:
            path = (folder / member.name).resolve()
            if not path.is_relative_to(folder.resolve()):
                raise tarfile.TarError(f"{member.name} lies outside it")
            content = members.extractfile(member) if member.isfile() else None
            if content:
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)


@contextmanager
def _downloading(name: str, publisher: str) -> Iterator[None]:
    """Turns any failure of a download into an `UnavailableError` that says what to do."""
    try:
        # A command's standard output may be JSON.
        with redirect_stdout(sys.stderr):
            yield
    except StoppedError:
        raise
    except Exception as error:  # each HTTP client has errors of its own
        raise UnavailableError(
            f"{name} is not in the cache, and {publisher} did not supply it: {_cause(error)}\n"
            "Run this on a machine that has internet and shares your ~/.cache:\n"
            f"  python -m hvd_detect.download {shlex.quote(name)}"
        ) from error


def _cause(error: BaseException | None) -> str:
    return str(error).strip().partition("\n")[0][:200]


def _has_checksum(path: Path, start: str) -> bool:
    return _sha256(path).startswith(start)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
