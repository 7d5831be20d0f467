"""Keeps the index of a large split, or of records, in the user's cache until its files change."""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile

from hvd_detect import console
from hvd_detect.cache import cache_folder
from hvd_detect.data.example import Split
from hvd_detect.data.record_files import Record, file_stamp

_WORTH_KEEPING = 2000  # images


def cached(read: Callable[[], Split], key: str) -> Split:
    """`key` stands for what `read` reads."""
    name = hashlib.sha256(f"{Path.cwd()}\0{key}".encode(errors="surrogateescape")).hexdigest()[:32]
    # What is absent, cut short or outdated is made again.
    stale = suppress(OSError, EOFError, pickle.UnpicklingError)
    with stale, (cache_folder("indexes") / name).open("rb") as file:
        readers, stamps = pickle.load(file)
        if readers == _readers() and all(file_stamp(x) == stamp for x, stamp in stamps.items()):
            return pickle.load(file)
    split = read()
    images = split.examples.images
    worth_it = len(images) >= _WORTH_KEEPING or any(isinstance(x, Record) for x in images[:1])
    if worth_it and not any(problem.severity == "error" for problem in split.problems):
        _keep(split, name)
    return split


def _keep(split: Split, name: str) -> None:
    stamps = {file: file_stamp(file) for file in split.made_from}
    try:
        folder = cache_folder("indexes")
        with NamedTemporaryFile(dir=folder) as file:
            for part in ((_readers(), stamps), split):
                pickle.dump(part, file, pickle.HIGHEST_PROTOCOL)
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


@cache
def _readers() -> str:
    """Another release may read the same files differently."""
    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return hashlib.sha256(code).hexdigest()
