"""Ends the whole job when one rank fails, with the cause shown once."""

import os
import socket
import sys
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from hvd_detect import console
from hvd_detect.distributed.launch import read_launch
from hvd_detect.errors import ExplainedError

# Time for the rank that should speak to do so, and for the launcher to end the rest.
_GRACE_SECONDS = 10

_job_enders: list[Callable[[int], None]] = []


def end_job_with(ender: Callable[[int], None]) -> None:
    _job_enders.append(ender)


def fail(error: BaseException) -> NoReturn:
    launch = read_launch()
    explained = isinstance(error, ExplainedError)
    status = error.exit_status if isinstance(error, ExplainedError) else 1
    # An explained error is mostly rank 0's too, and a broken collective is another rank's doing.
    lost_peer = launch.size > 1 and "Horovod" in str(error) and not explained
    if lost_peer or (explained and launch.rank > 0):
        time.sleep(_GRACE_SECONDS)
    where = f"rank {launch.rank} on {socket.gethostname()}: " if launch.size > 1 else ""
    if explained:
        console.error(f"{where if launch.rank else ''}{error}")
    elif isinstance(error, KeyboardInterrupt):
        console.error(f"{where}interrupted")
    else:
        console.error(where + "".join(traceback.format_exception(error)).rstrip())
    sys.stdout.flush()
    try:
        for ender in _job_enders:
            ender(status)
    finally:
        # A normal exit would wait in Horovod's shutdown for ranks that wait for this one.
        os._exit(status)
