"""Has the kernel kill this process if it freezes.

MPI and SLURM clear away a frozen rank. Horovod's Gloo launcher cannot reach one on another host,
where it would hold its GPU for ever, and an elastic job would wait for it.
"""

import ctypes
import signal
import threading
import time

from hvd_detect.distributed.stalls import Limits

# This leaves the heartbeat time to name the frozen rank before it is killed.
_MARGIN_SECONDS = 10


class _SignalEvent(ctypes.Structure):
    """Linux's `sigevent`. A `notify` of zero asks for a signal."""

    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("unused", ctypes.c_char * 64),
    )


class _TimerSetting(ctypes.Structure):
    """Linux's `itimerspec`. With an interval of zero, the timer fires once."""

    _fields_ = (
        ("interval_seconds", ctypes.c_long),
        ("interval_nanoseconds", ctypes.c_long),
        ("delay_seconds", ctypes.c_long),
        ("delay_nanoseconds", ctypes.c_long),
    )


def die_if_frozen(limits: Limits) -> None:
    """Sets a timer that sends SIGKILL, and starts a thread that keeps postponing it."""
    # Python's timers send SIGALRM, which a stopped process does not act on.
    library = ctypes.CDLL("librt.so.1", use_errno=True)
    timer = ctypes.c_void_p()
    event = _SignalEvent(signal=signal.SIGKILL)
    if library.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(timer)):
        raise OSError(ctypes.get_errno(), "timer_create failed")

    def postpone() -> None:
        while True:
            setting = _TimerSetting(delay_seconds=round(limits.stall) + _MARGIN_SECONDS)
            library.timer_settime(timer, 0, ctypes.byref(setting), None)
            time.sleep(1)

    threading.Thread(target=postpone, name="watchdog", daemon=True).start()
