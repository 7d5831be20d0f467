"""Has the kernel kill this process if it freezes.

MPI and SLURM clear away a frozen rank. Horovod's Gloo launcher cannot reach one on another host,
where it would hold its GPU for ever, and an elastic job would wait for it.
"""

import ctypes
import signal
import threading
import time

from hvd_detect.distributed.stalls import Limits

# The heartbeat names the rank first.
_MARGIN_SECONDS = 10


class _SignalEvent(ctypes.Structure):
    """Linux's `sigevent`. A `notify` of zero asks for a signal."""

    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("unused", ctypes.c_char * 64),
    )


def die_if_frozen(limits: Limits) -> None:
    # Python's timers send SIGALRM, which a stopped process does not act on.
    library, timer = ctypes.CDLL("librt.so.1", use_errno=True), ctypes.c_void_p()
    event = _SignalEvent(signal=signal.SIGKILL)
    if library.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(timer)):
        raise OSError(ctypes.get_errno(), "timer_create failed")

    def postpone() -> None:
        while True:
            once_after = (ctypes.c_long * 4)(0, 0, round(limits.stall) + _MARGIN_SECONDS, 0)
            library.timer_settime(timer, 0, once_after, None)
            time.sleep(1)

    threading.Thread(target=postpone, name="dead man", daemon=True).start()
