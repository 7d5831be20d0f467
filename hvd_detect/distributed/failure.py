"""Ends the whole job when one rank fails, with the cause shown once."""

import os
import shutil
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from hvd_detect.distributed.launch import read_launch
from hvd_detect.errors import ExplainedError, RankError
from hvd_detect.system import console
from hvd_detect.system.output_files import scratch_folders

# Time for the rank that should speak to do so, and for the launcher to end the rest.
GRACE_SECONDS = 10

Reporter = Callable[[str, int], None]

_ending = threading.Lock()
_aborts: list[Callable[[int], None]] = []
_reporter: Reporter | None = None
_last_duty: Callable[[float], object] | None = None


def abort_with(abort: Callable[[int], None]) -> None:
    """Registers a way to end ranks that cannot be told to."""
    _aborts.append(abort)


def before_ending(duty: Callable[[float], object]) -> None:
    """Registers what a failure waits for, which is told how many seconds it has."""
    global _last_duty
    _last_duty = duty


def report_through(reporter: Reporter | None) -> None:
    global _reporter
    _reporter = reporter


def is_broken_collective(error: BaseException) -> bool:
    return not isinstance(error, ExplainedError) and "Horovod" in str(error)


def fail(error: BaseException) -> NoReturn:
    """Ends the job with this error. Any thread may call this."""
    launch, reporter = read_launch(), _reporter
    where = f"rank {launch.rank} on {socket.gethostname()}: " if launch.size > 1 else ""
    status = error.exit_status if isinstance(error, ExplainedError) else 1
    if isinstance(error, ExplainedError):
        # srun's own status is the highest of its tasks', and so tells a batch script nothing.
        if error.ending and (path := os.environ.get("HVD_DETECT_ENDING_FILE")):
            with suppress(OSError):
                Path(path).write_text(error.ending)
        is_local = isinstance(error, RankError)
        text = f"{where if is_local or launch.rank else ''}{error}"
        # Other explained errors are mostly rank 0's too, and it is the one to tell them.
        if launch.rank > 0 and not (is_local and reporter):
            time.sleep(GRACE_SECONDS)
    elif isinstance(error, KeyboardInterrupt):
        text = f"{where}interrupted"
    else:
        text = where + "".join(traceback.format_exception(error)).rstrip()
        # That is another rank's doing, which the heartbeat is about to name.
        if launch.size > 1 and is_broken_collective(error):
            time.sleep(GRACE_SECONDS * (2 if launch.rank else 1))
    if reporter:
        reporter(text, status)
    end(text, status, force=True)


def end(
    text: str | None,
    status: int,
    tell_others: Callable[[], None] | None = None,
    force: bool = False,
) -> NoReturn:
    """Ends this process. Of several threads that call, the first has the last word."""
    _ending.acquire()
    # A log on dead storage, or an abort over a cut link, must not keep the process.
    signal.alarm(GRACE_SECONDS)
    try:
        if text:
            console.error(text)
        if _last_duty:
            _last_duty(GRACE_SECONDS / 2)
        for folder in list(scratch_folders):
            shutil.rmtree(folder, ignore_errors=True)
        if tell_others:
            tell_others()
        for abort in _aborts if force else ():
            abort(status)
    finally:
        # A normal exit would wait in Horovod's shutdown for ranks that wait for this one.
        os._exit(status)


@contextmanager
def deadline(seconds: float, message: str) -> Iterator[None]:
    """A time limit for waits that the heartbeat does not cover."""
    timer = threading.Timer(seconds, fail, [RankError(message)])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
