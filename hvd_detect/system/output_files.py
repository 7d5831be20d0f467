"""Keeps commands from replacing a file that they did not write, and from leaving half of one."""

import signal
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hvd_detect.errors import InputError, StoppedError

# The pictures of `predict` and our plots have this among their metadata.
MARK = "written by hvd_detect"
_ENDS = 2**12  # bytes; a PDF has its metadata at the end


def is_marked(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        start = file.read(_ENDS)
        file.seek(max(path.stat().st_size - 4 * _ENDS, 0))
        return MARK.encode() in start + file.read()
    return False


def refuse_to_replace(
    paths: Iterable[Path], flag: str, is_ours: Callable[[Path], bool] = lambda _: False
) -> None:
    """`is_ours` knows a file without the mark, because its format has no place for one."""
    for path in paths:
        is_taken = path.is_symlink() or path.exists()
        if is_taken and not (path.is_file() and (is_marked(path) or is_ours(path))):
            raise InputError(
                f"{path} was not written by this command, and is left untouched. Move it away, or "
                f"name another {flag}."
            )


@contextmanager
def drafting(target: Path) -> Iterator[Path]:
    """A path at which to write a file or folder. It becomes `target` only if the block succeeds."""
    with scratch_folder(target.parent) as scratch:
        draft = scratch / target.name
        yield draft
        draft.replace(target)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A hidden folder there, which is removed afterwards, even if a signal ends the command."""

    def stop(number: int, _: object) -> None:
        raise StoppedError(f"stopped by {signal.Signals(number).name}. Nothing was written.")

    # A training has handlers of its own, and only the main thread may set any.
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGHUP) if is_main else ()
    taken = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in taken:
            signal.signal(number, stop)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=parent) as folder:
            unfinished.add(folder)
            try:
                yield Path(folder)
            finally:
                unfinished.discard(folder)
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


# For a job that ends without unwinding.
unfinished: set[str] = set()
