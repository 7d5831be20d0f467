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
_POLL_MILLISECONDS = 500

_cause: str | None = None
_held = False


def listen() -> None:
    """Starts a thread that waits for a stop signal, or for the launcher's end.

    A handler would not do, since Python runs one only between the main thread's calls.
    """
    # Python writes the number of each signal into this pipe at once.
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    signal.set_wakeup_fd(write_end)
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    # A forked child, such as a worker of multiprocessing, would write its own signals there too.
    os.register_at_fork(after_in_child=_stop_listening)
    threading.Thread(target=_watch, args=[read_end], name="preemption", daemon=True).start()


def _stop_listening() -> None:
    signal.set_wakeup_fd(-1)
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def stop_cause() -> str | None:
    """Returns what asked this rank to stop, such as "SIGTERM", or None if nothing has."""
    return _cause


@contextmanager
def stops_held(held: bool = True) -> Iterator[None]:
    """Within the block, a stop is only noted, for `stop_cause` to report.

    With `held=False` a stop ends the job at once again, as does one that was noted earlier.
    """
    global _held
    was_held = _held
    _held = held
    try:
        if _cause and not held:
            raise _stopped()
        yield
    finally:
        _held = was_held


def _watch(signal_pipe: int) -> None:
    global _cause
    events = select.poll()
    shell = None
    events.register(signal_pipe, select.POLLIN)
    if read_launch().launcher != "python":
        # A launcher that ends takes its end of our output with it. Over ssh, that is the only sign.
        events.register(_STDOUT, 0)
        shell = _horovodrun_shell()
    while True:
        ready = dict(events.poll(_POLL_MILLISECONDS))
        stdout_closed = _STDOUT in ready
        if stdout_closed:
            events.unregister(_STDOUT)
        # The pipe gets every signal that has a Python handler, the user's own included.
        number = os.read(signal_pipe, 1)[0] if signal_pipe in ready else None
        if number in _SIGNALS:
            cause = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
        elif _cause is None and (stdout_closed or (shell and _has_ended(shell))):
            cause = "the end of the launcher"
        else:
            continue
        is_second_ctrl_c = _cause == "Ctrl-C" and cause == "Ctrl-C"
        _cause = _cause or cause
        if is_second_ctrl_c or not _held:
            fail(_stopped())


def _horovodrun_shell() -> psutil.Process | None:
    """Finds the shell that horovodrun becomes over MPI. It dies of a signal, and passes none on."""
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
