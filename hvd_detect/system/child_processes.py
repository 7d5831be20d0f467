"""The processes that work for a job: they get none of its stop signals, but die when it does."""

import ctypes
import signal
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_SET_PARENT_DEATH_SIGNAL = 1  # Linux's PR_SET_PDEATHSIG


@contextmanager
def sparing_children() -> Iterator[None]:
    """A process that this thread starts within the block never receives a stop signal.

    A scheduler signals every process of a job, and the job needs its children while it saves. A
    child inherits the blocked signals, so it is safe even before it could set a handler.
    """
    blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked_before)


def die_with_parent() -> None:
    """Has the kernel kill this process when its parent ends, however that comes about."""
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
