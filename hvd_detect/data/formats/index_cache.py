"""Keeps the index of a large split, or of records, in the user's cache until its files change."""

import ctypes
import hashlib
import pickle
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO

from hvd_detect.data.example import Split
from hvd_detect.data.files.record_files import Record, file_stamp
from hvd_detect.system import console
from hvd_detect.system.cache import cache_folder
from hvd_detect.system.fingerprint import code_fingerprint

_WORTH_KEEPING = 2000  # images
_SEAL_BYTES = 4


def cached(read: Callable[[], Split], key: str) -> Split:
    """The split from the cache, or else from `read`. `key` stands for what that reads."""
    name = hashlib.sha256(f"{Path.cwd()}\0{key}".encode(errors="surrogateescape")).hexdigest()[:32]
    # What is absent, damaged or outdated is made again.
    with suppress(OSError), (cache_folder("indexes") / name).open("rb") as file:
        if file.read(_SEAL_BYTES) == _seal(file):
            file.seek(_SEAL_BYTES)
            if all(file_stamp(x) == stamp for x, stamp in pickle.load(file).items()):
                return pickle.load(file)
    started, split = time.time_ns(), read()
    images = split.examples.images
    worth_it = len(images) >= _WORTH_KEEPING or any(isinstance(x, Record) for x in images[:1])
    if worth_it and not any(problem.severity == "error" for problem in split.problems):
        _keep(split, name, started)
    _release_freed_memory()
    return split


def _keep(split: Split, name: str, started: int) -> None:
    stamps = {file: file_stamp(file) for file in split.made_from}
    # A file that was saved during the reading may differ from what was read.
    if any(started < x <= time.time_ns() for _, *times in stamps.values() for x in times):
        return
    try:
        folder = cache_folder("indexes")
        with NamedTemporaryFile(dir=folder) as file:
            file.seek(_SEAL_BYTES)
            for part in (stamps, split):
                pickle.dump(part, file, pickle.HIGHEST_PROTOCOL)
            seal = _seal(file)
            file.seek(0)
            file.write(seal)
            file.flush()
            (folder / name).unlink(missing_ok=True)
            # Another job may have just done the same.
            with suppress(FileExistsError):
                (folder / name).hardlink_to(file.name)
    except OSError as error:
        console.warn(
            f"the index of {split.source} cannot be cached, so each start will read it anew: "
            f"{error}. XDG_CACHE_HOME moves the cache."
        )


def _seal(file: IO[bytes]) -> bytes:
    """A checksum of an index, and of the code: another release may read the files differently."""
    file.seek(_SEAL_BYTES)
    checksum = zlib.crc32(code_fingerprint("data").encode())
    while piece := file.read(2**22):
        checksum = zlib.crc32(piece, checksum)
    return checksum.to_bytes(_SEAL_BYTES)


def _release_freed_memory() -> None:
    """Returns freed memory to the system: glibc would keep hundreds of megabytes for the run."""
    ctypes.CDLL(None).malloc_trim(0)
