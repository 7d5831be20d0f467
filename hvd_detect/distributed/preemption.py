"""Turns a signal, or the loss of the launcher, into an orderly stop.

While there is unsaved work, the stop is held for the training loop to act on. At any other time
the job ends at once.
"""

import os
import select
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from hvd_detect.distributed.failure import fail
from hvd_detect.distributed.launch import read_launch
from hvd_detect.errors import StoppedError

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_STDOUT = 1

_cause: str | None = None
_held = False


def listen() -> None:
    """Listens on a thread, since Python runs a handler only between the main thread's calls."""
    heard, told = os.pipe()
    os.set_blocking(told, False)
    signal.set_wakeup_fd(told)
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    # A forked child, such as a worker of multiprocessing, would tell of its own signals.
    os.register_at_fork(after_in_child=_stop_listening)
    threading.Thread(target=_watch, args=[heard], name="preemption", daemon=True).start()


def _stop_listening() -> None:
    signal.set_wakeup_fd(-1)
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def stop_cause() -> str | None:
    """Why this rank was asked to stop, if it was."""
    return _cause


@contextmanager
def stops_held(held: bool = True) -> Iterator[None]:
    global _held
    before, _held = _held, held
    try:
        if _cause and not held:
            raise _stopped()
        yield
    finally:
        _held = before


def _watch(heard: int) -> None:
    global _cause
    events, shell = select.poll(), None
    events.register(heard, select.POLLIN)
    if read_launch().launcher != "python":
        # A launcher that ends takes its end of our output with it. Over ssh, that is the only sign.
        events.register(_STDOUT, 0)
        shell = _horovodrun_shell()
    while True:
        ready = dict(events.poll(500))
        if _STDOUT in ready:
            events.unregister(_STDOUT)
        # The pipe hears of every signal that has a Python handler, the user's own included.
        number = os.read(heard, 1)[0] if heard in ready else None
        if number in _SIGNALS:
            cause = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
        elif _cause is None and (_STDOUT in ready or (shell and _has_ended(shell))):
            cause = "the end of the launcher"
        else:
            continue
        insisting = _cause == cause == "Ctrl-C"
        _cause = _cause or cause
        if insisting or not _held:
            fail(_stopped())


def _horovodrun_shell() -> psutil.Process | None:
    """Over MPI, horovodrun becomes a shell, which dies of a signal without passing it on."""
    with suppress(psutil.Error):
        for process in psutil.Process().parents():
            if " ".join(process.cmdline()).startswith("/bin/sh -c mpirun --allow-run-as-root"):
                return process
    return None


def _has_ended(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def _stopped() -> StoppedError:
    return StoppedError(f"stopped by {_cause}. Run the same command to resume.")
