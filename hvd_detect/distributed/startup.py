"""Starts TensorFlow and Horovod in the order that they need, and without their noise."""

import ctypes
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from hvd_detect.distributed.launch import read_launch, ring_variables
from hvd_detect.errors import InputError

if TYPE_CHECKING:
    from hvd_detect.distributed.world import World

_DEFAULTS = {
    "TF_ENABLE_ONEDNN_OPTS": "1",  # off by default on some CPUs, and a third faster
    "TF_CPP_MIN_LOG_LEVEL": "3",
    # Rank 0 may download or score for minutes while the others wait.
    "HOROVOD_STALL_CHECK_TIME_SECONDS": "1800",
}
# Horovod's thread polls its peers every millisecond, and Open MPI spins while it waits for them.
# Where the cores do the training, that takes half of them.
_CPU_DEFAULTS = {"HOROVOD_CYCLE_TIME": "20", "OMPI_MCA_mpi_yield_when_idle": "1"}


def start_world(ring: bool = True) -> "World":
    """Call this before importing anything that imports TensorFlow."""
    launch = read_launch()
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    if launch.size > 1 and importlib.util.find_spec("horovod") is None:
        raise InputError(
            f"{launch.launcher} started {launch.size} processes, but Horovod is not installed.\n"
            "Run: python -m hvd_detect.build_horovod"
        )
    if ring:
        os.environ.update(ring_variables(os.environ))
    with _held_stderr():
        import tensorflow as tf

        tf.get_logger().setLevel("ERROR")
        has_gpu = bool(tf.config.list_physical_devices("GPU"))
    if not has_gpu:
        _keep_freed_memory()
        for name, value in _CPU_DEFAULTS.items():
            os.environ.setdefault(name, value)
    if launch.size > 1:
        from hvd_detect.distributed.horovod_world import HorovodWorld

        return HorovodWorld(launch)
    from hvd_detect.distributed.world import World

    return World()


def _keep_freed_memory() -> None:
    """Otherwise glibc returns each step's tensors to the kernel, and the next faults them in."""
    trim_threshold, top_pad, mmap_threshold = -1, -2, -3
    for parameter, megabytes in ((trim_threshold, 1024), (top_pad, 128), (mmap_threshold, 32)):
        ctypes.CDLL(None).mallopt(parameter, megabytes << 20)


@contextmanager
def _held_stderr() -> Iterator[None]:
    """TensorFlow's libraries log before they read their log level. Shown only if they fail."""
    if os.environ["TF_CPP_MIN_LOG_LEVEL"] != "3":
        yield
        return
    with os.fdopen(os.memfd_create("stderr"), "w+b") as held:
        original = os.dup(2)
        os.dup2(held.fileno(), 2)
        try:
            try:
                yield
            finally:
                sys.stderr.flush()
                os.dup2(original, 2)
                os.close(original)
        except BaseException:
            held.seek(0)
            sys.stderr.buffer.write(held.read())
            raise
