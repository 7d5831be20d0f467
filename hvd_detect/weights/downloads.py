"""Fetches weights from their publishers, once. What is in the cache needs no network."""

import hashlib
import re
import shlex
import shutil
import sys
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from hvd_detect.cache import cache_folder
from hvd_detect.distributed.launch import read_launch
from hvd_detect.errors import InputError
from hvd_detect.own_files import scratch_folder
from hvd_detect.progress_bar import progress_bar

ARCHIVES = (".tar.gz", ".tgz", ".tar")

_TIMEOUT_SECONDS, _CHUNK = 30, 2**20


class UnavailableError(InputError):
    """The weights are not in the cache, and their publisher did not supply them."""


def is_hub_name(source: str) -> bool:
    is_file_name = source.endswith((".safetensors", ".pth", ".pt", ".bin"))
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)) and not is_file_name


def from_hub(repository: str, file: str, name: str) -> Path:
    """A file of a model on Hugging Face. `name` is what the download command takes for it."""
    import huggingface_hub as hub

    if isinstance(cached := hub.try_to_load_from_cache(repository, file), str):
        return Path(cached)
    # Its notices redraw one line, which a launcher's tags garble.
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
    """The SHA-256 that Hugging Face gives as a large file's ETag. A small file has none."""
    import huggingface_hub as hub

    etag = hub.get_hf_file_metadata(hub.hf_hub_url(repository, file), retry_on_errors=True).etag
    if etag and re.fullmatch("[0-9a-f]{64}", etag):
        return etag
    return ""


def from_url(url: str, name: str, checksum: str = "") -> Path:
    """`checksum` is the start of the file's SHA-256, where its publisher gives one."""
    import requests

    with _downloading(name, url):
        path = cache_folder("weights") / url.rpartition("/")[2]
        if path.exists():
            return path
        with (
            scratch_folder(path.parent) as scratch,
            requests.get(url, stream=True, timeout=_TIMEOUT_SECONDS) as reply,
        ):
            reply.raise_for_status()
            size, draft = int(reply.headers.get("Content-Length", 0)), Path(scratch, path.name)
            options = {"desc": path.name, "total": size, "unit": "B", "unit_scale": True}
            with draft.open("wb") as file, progress_bar(read_launch().size == 1, **options) as bar:
                for chunk in reply.iter_content(_CHUNK):
                    bar.update(file.write(chunk))
            if not _has_checksum(draft, checksum):
                raise ValueError("it arrived with another checksum")
            draft.replace(path)
    return path


def unpacked(archive: Path) -> Path:
    """The folder that a tar file holds, unpacked into the cache."""
    try:
        with archive.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        folder = cache_folder("unpacked") / digest
        if not folder.exists():
            with scratch_folder(folder.parent) as scratch:
                _unpack(archive, Path(scratch, digest))
                # Another job may have been quicker.
                if not folder.exists():
                    Path(scratch, digest).rename(folder)
    except (OSError, EOFError, tarfile.TarError) as error:
        cause = str(error).partition("\n")[0].rstrip(":")
        raise InputError(
            f"{archive} cannot be unpacked: {cause}. If it is cut short, fetch it anew."
        ) from error
    inside = [each for each in folder.iterdir() if not each.name.startswith(".")]
    return inside[0] if len(inside) == 1 and inside[0].is_dir() else folder


def _unpack(archive: Path, folder: Path) -> None:
    """Writes only plain files, and only into the folder. Python has a filter from 3.11.4 on."""
    folder.mkdir()
    with tarfile.open(archive) as members:
        for member in members:
            path = (folder / member.name).resolve()
            if not path.is_relative_to(folder.resolve()):
                raise tarfile.TarError(f"{member.name} lies outside it")
            if member.isfile() and (content := members.extractfile(member)):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)


@contextmanager
def _downloading(name: str, publisher: str) -> Iterator[None]:
    try:
        # A command's standard output may be JSON.
        with redirect_stdout(sys.stderr):
            yield
    except Exception as error:  # each HTTP client has errors of its own
        cause = str(error).strip().partition("\n")[0][:200]
        raise UnavailableError(
            f"{name} is not in the cache, and {publisher} did not supply it: {cause}\n"
            "Run this on a machine that has internet and shares your ~/.cache:\n"
            f"  python -m hvd_detect.download {shlex.quote(name)}"
        ) from error


def _has_checksum(path: Path, start: str) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().startswith(start)
