"""Keeps commands from replacing a file that they did not write, and from leaving half of one.

Every output is first written as a draft, which `move_into_place` then gives its real name. So an
output is whole or absent, even after a kill or a power cut.
"""

import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hvd_detect.errors import InputError, StoppedError

# Our pictures, plots and pages have this text among their metadata.
MARK = "written by hvd_detect"
_MARKED_HEAD_BYTES = 2**12
_MARKED_TAIL_BYTES = 2**14  # a PDF has its metadata at the end

# The scratch folders in use. A job that exits without unwinding removes them itself.
scratch_folders: set[str] = set()


def is_marked(path: Path) -> bool:
    """Whether a file has our mark near its start or its end."""
    with suppress(OSError), path.open("rb") as file:
        head = file.read(_MARKED_HEAD_BYTES)
        file.seek(max(path.stat().st_size - _MARKED_TAIL_BYTES, 0))
        tail = file.read()
        return MARK.encode() in head + tail
    return False


def refuse_to_replace(
    paths: Iterable[Path], flag: str, is_ours: Callable[[Path], bool] = lambda _: False
) -> None:
    """Raises if any path holds something that we did not write. `flag` is what named the paths.

    `is_ours` recognises our files in a format that has no place for the mark.
    """
    for path in paths:
        if not (path.is_symlink() or path.exists()):
            continue
        if path.is_file() and (is_marked(path) or is_ours(path)):
            continue
        raise InputError(
            f"{path} was not written by this command, and is left untouched. Move it away, or "
            f"name another {flag}."
        )


@contextmanager
def drafting(target: Path) -> Iterator[Path]:
    """Gives a path at which to write a file or folder, which becomes `target` if all goes well.

    Each draft has a scratch folder of its own, so several processes may write the same target.
    """
    with scratch_folder(target.parent) as scratch:
        draft = scratch / target.name
        yield draft
        move_into_place(draft, target)


@contextmanager
def drafting_at(draft: Path, target: Path) -> Iterator[Path]:
    """Works like `drafting`, with a fixed path for the draft. It suits a target with one writer.

    A run writes this way, since it may be killed at any time: the next write clears away the draft
    that a kill has left. Signals are left to the run, which may want to finish writing.
    """
    _discard(draft)
    try:
        yield draft
        move_into_place(draft, target)
    finally:
        # On a full disk, the room is needed.
        _discard(draft)


def write_durably(path: Path, content: bytes) -> None:
    """Replaces a file that has one writer, such as a file in a run's folder."""
    with drafting_at(path.with_name(f".{path.name}.partial"), path) as draft:
        draft.write_bytes(content)


def move_into_place(draft: Path, target: Path) -> None:
    """Renames a finished file or folder to `target`, once all of it is on the disk."""
    _sync_contents(draft)
    draft.replace(target)
    _sync_names(target.parent)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Gives a hidden folder in `parent`, and removes it afterwards, even after a stop signal."""
    with _signals_as_errors(), tempfile.TemporaryDirectory(prefix=".partial-", dir=parent) as name:
        scratch_folders.add(name)
        try:
            yield Path(name)
        finally:
            scratch_folders.discard(name)


@contextmanager
def _signals_as_errors() -> Iterator[None]:
    """Turns SIGTERM and SIGHUP into exceptions, where they would end the process on the spot."""

    def stop(number: int, _frame: object) -> None:
        raise StoppedError(f"stopped by {signal.Signals(number).name}. Nothing was written.")

    # Only the main thread may set a handler, and a training has set its own.
    unhandled = []
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                unhandled.append(number)
    try:
        for number in unhandled:
            signal.signal(number, stop)
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)


def _sync_contents(path: Path) -> None:
    """Waits until a file, or a folder with all that it holds, is on the disk."""
    if path.is_symlink():
        return
    if path.is_dir():
        for child in path.iterdir():
            _sync_contents(child)
        _sync_names(path)
    else:
        _fsync(path)


def _sync_names(folder: Path) -> None:
    """Waits until a folder's list of names is on the disk."""
    # Some network and object stores cannot sync a folder, and do not need to.
    with suppress(OSError):
        _fsync(folder)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _discard(draft: Path) -> None:
    """Removes a file or folder if it can. It never raises, which would hide an earlier error."""
    with suppress(OSError):
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        else:
            draft.unlink()
