"""Starts TensorFlow and Horovod in the order that they need, and without their noise."""

import ctypes
import importlib.util
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hvd_detect.distributed.launch import Launch, read_launch, ring_variables
from hvd_detect.distributed.stalls import Limits
from hvd_detect.errors import InputError
from hvd_detect.system import console
from hvd_detect.system.quiet_tensorflow import held_stderr, tensorflow

if TYPE_CHECKING:
    from hvd_detect.distributed.world import World

_NEVER = 2_000_000  # seconds; in milliseconds, it still fits 32 bits
_DEFAULTS = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    # It takes rank 0's honest work for a stall. The heartbeat knows the difference.
    "HOROVOD_STALL_CHECK_DISABLE": "1",
    # What Horovod would fuse depends on timing, and with it the order of each sum.
    "HOROVOD_DISABLE_GROUP_FUSION": "1",
}
# Horovod's thread polls its peers every millisecond, and Open MPI spins while it waits for them.
# Where the cores do the training, that takes half of them.
_CPU_DEFAULTS = {"HOROVOD_CYCLE_TIME": "10", "OMPI_MCA_mpi_yield_when_idle": "1"}


def start_world(ring: bool = True, stall_seconds: float | None = None) -> "World":
    """Call this before importing anything that imports TensorFlow."""
    launch, limits = read_launch(), Limits(stall_seconds or Limits.stall)
    # Gloo's timeout names no rank. Only an elastic job needs it, to break off from a silent host.
    gloo_seconds = limits.join + 5 if launch.elastic else _NEVER
    os.environ.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", str(round(gloo_seconds)))
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    if launch.needs_horovod and importlib.util.find_spec("horovod") is None:
        raise InputError(
            f"{launch.launcher} started {launch.size} processes, but Horovod is not installed.\n"
            "Run: python -m hvd_detect.build_horovod"
        )
    if ring:
        os.environ.update(ring_variables(os.environ))
    with held_stderr():
        has_gpu = bool(tensorflow().config.list_physical_devices("GPU"))
    if not has_gpu:
        _keep_freed_memory()
        for name, value in _CPU_DEFAULTS.items():
            os.environ.setdefault(name, value)
    if launch.elastic:
        _leave_fusion_to_horovod(launch)
    # The GPU waits for the all-reduce, in place of the host. A timeline needs the host to wait, and
    # so does an elastic job. On several streams, the last all-reduce would not end last.
    has_one_stream = os.environ.get("HOROVOD_NUM_NCCL_STREAMS", "1") == "1"
    if launch.elastic or "HOROVOD_TIMELINE" in os.environ or not has_one_stream:
        os.environ.pop("HOROVOD_ENABLE_ASYNC_COMPLETION", None)
    elif has_gpu:
        os.environ.setdefault("HOROVOD_ENABLE_ASYNC_COMPLETION", "1")
    return _make_world(launch, limits)


def start_world_for(settings: Mapping[str, Any], timeline: bool = False) -> "World":
    """Starts the world as a training with these settings wants it."""
    if "sync" in (settings.get("model.norm"), settings.get("model.ssd.norm")):
        # Each of its layers waits for a cycle, twice a step.
        os.environ.setdefault("HOROVOD_CYCLE_TIME", "1")
    if timeline:
        os.environ.setdefault("HOROVOD_TIMELINE", "DYNAMIC")
    return start_world(
        settings.get("train.allreduce") != "auto", settings.get("train.stall_seconds")
    )


def imagined_world(ranks: int) -> "World":
    """So many ranks, each with a device like this process's. It is for planning only."""
    tensorflow()
    world = _make_world(Launch(), Limits())
    world.size, world.placements = ranks, world.placements * ranks
    return world


def _leave_fusion_to_horovod(launch: Launch) -> None:
    """Unsets the fusion threshold: beside a cycle time, it crashes Horovod as ranks regroup."""
    dropped = "HOROVOD_CYCLE_TIME" in os.environ and os.environ.pop("HOROVOD_FUSION_THRESHOLD", "")
    if dropped and launch.rank == 0:
        console.warn(
            "HOROVOD_FUSION_THRESHOLD is ignored: together with HOROVOD_CYCLE_TIME, it crashes "
            "Horovod when an elastic job's hosts change."
        )


def _make_world(launch: Launch, limits: Limits) -> "World":
    if launch.elastic:
        from hvd_detect.distributed.elastic import ElasticWorld

        return ElasticWorld(launch, limits)
    if launch.needs_horovod:
        from hvd_detect.distributed.horovod_world import HorovodWorld

        return HorovodWorld(launch, limits)
    from hvd_detect.distributed.devices import take_devices
    from hvd_detect.distributed.world import World

    return World(take_devices(rank=0, local_rank=0, local_size=1), limits)


def _keep_freed_memory() -> None:
    """Keeps freed memory, or each step would fault the last one's tensors in again."""
    trim_threshold, top_pad, most_mappings, most_arenas = -1, -2, -4, -8
    # Only the main arena obeys the first two, and only for what is not mapped by itself.
    settings = {trim_threshold: 2**31 - 1, top_pad: 128 << 20, most_mappings: 0, most_arenas: 1}
    for parameter, value in settings.items():
        ctypes.CDLL(None).mallopt(parameter, value)
