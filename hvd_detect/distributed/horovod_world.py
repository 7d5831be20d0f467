"""Several ranks, joined by Horovod."""

import atexit
import os
import pickle
import signal
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from hvd_detect.distributed import failure
from hvd_detect.distributed.devices import take_devices
from hvd_detect.distributed.heartbeat import Heartbeat
from hvd_detect.distributed.launch import Launch
from hvd_detect.distributed.links import connect_ranks
from hvd_detect.distributed.stalls import Limits
from hvd_detect.distributed.watchdog import die_if_frozen
from hvd_detect.distributed.world import Value, World
from hvd_detect.errors import InputError
from hvd_detect.horovod_build.wheel import installed_build_is_current

try:
    import horovod.tensorflow as hvd
except Exception as error:  # a stale build fails in the dynamic loader, in several ways
    raise InputError(
        f"Horovod does not load with this TensorFlow and MPI: {error}\n"
        "Run: python -m hvd_detect.build_horovod"
    ) from error

_PIECE_BYTES = 2**24


class HorovodWorld(World):
    def __init__(self, launch: Launch, limits: Limits) -> None:
        if launch.launcher == "horovodrun":
            die_if_frozen(limits)
        with _start_deadline(limits):
            hvd.init()
        if not launch.elastic:
            _refuse_separate_worlds(launch)
        if hvd.mpi_enabled():
            failure.abort_with(_abort_mpi)
        super().__init__(take_devices(hvd.rank(), hvd.local_rank(), hvd.local_size()), limits)
        self.with_nccl = bool(hvd.nccl_built())
        self.queues_sums = os.environ.get("HOROVOD_ENABLE_ASYNC_COMPLETION", "0") != "0"
        self.backend, self.build = self._describe_backend(), _describe_build()
        self.build_is_current = installed_build_is_current()
        self._meet()
        atexit.register(self._leave)

    def _meet(self) -> None:
        self.rank, self.size = hvd.rank(), hvd.size()
        self.local_rank, self.local_size = hvd.local_rank(), hvd.local_size()
        self.placement = replace(self.placement, rank=self.rank)
        with _start_deadline(self.limits, margin=5):
            self.placements = self.gather(self.placement)
            links = connect_ranks(self, self.limits.join)
        self._heartbeat = Heartbeat(self, links)

    def _leave(self) -> None:
        self._heartbeat.close()
        # Horovod's shutdown comes next, and waits for every rank.
        signal.alarm(round(self.limits.join))

    def broadcast(self, value: Value, root: int = 0) -> Value:
        # hvd.broadcast_object converts its bytes one at a time: minutes for a model's weights.
        sending, large = self.rank == root, list[memoryview]()
        # Arrays travel from their own memory and in pieces, so that none is held several times.
        head = pickle.dumps(value if sending else None, 5, buffer_callback=_large_into(large))
        parts = [np.frombuffer(part, np.uint8) for part in (memoryview(head), *large)]
        with tf.device("CPU"), self.doing("a broadcast", "waiting"):
            count = _received(np.array([len(parts)]), root)
            sizes = [part.size for part in parts] if sending else [0] * count[0]
            sizes = _received(np.array(sizes), root).tolist()
            parts = parts if sending else [np.empty(size, np.uint8) for size in sizes]
            for part in parts:
                for start in range(0, part.size, _PIECE_BYTES):
                    piece = part[start : start + _PIECE_BYTES]
                    received = _received(piece, root)
                    if not sending:
                        piece[:] = received
        return (
            value if sending else pickle.loads(parts[0].data, buffers=[x.data for x in parts[1:]])
        )

    def gather(self, value: Value) -> list[Value]:
        data = _pickled(value)
        with tf.device("CPU"), self.doing("a gather", "waiting"):
            sizes = hvd.allgather(tf.constant([data.size], tf.int64), name="object_sizes").numpy()
            joined = hvd.allgather(tf.constant(data), name="objects").numpy()
        return [pickle.loads(part.data) for part in np.split(joined, sizes.cumsum()[:-1])]

    def sum(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        return hvd.allreduce(tensor, op=hvd.Sum, name=name, ignore_name_scope=True)

    def distribute(self, optimizer: tf.compat.v1.train.Optimizer) -> tf.compat.v1.train.Optimizer:
        # Made outside a graph, it passes its own code through AutoGraph, which slows the start.
        with tf.Graph().as_default():
            wrapped = hvd.DistributedOptimizer(optimizer, op=hvd.Sum)
        # Horovod pairs tensors by their nodes' names, which hold a count of the graph's other
        # nodes: ranks that traced differently would wait for each other for ever. It can use
        # fixed names, but does not offer that for this kind of optimizer.
        wrapped._allreduce_grads = partial(wrapped._allreduce_grads, use_generic_names=True)
        return wrapped

    def record_timeline(self, path: Path | None) -> None:
        # Any other value is the user's own timeline.
        if os.environ.get("HOROVOD_TIMELINE") != "DYNAMIC":
            return
        if path:
            hvd.mpi_ops._basics.start_timeline(str(path))
        else:
            hvd.mpi_ops._basics.stop_timeline()

    def _describe_backend(self) -> str:
        if self.placement.gpu and self.with_nccl:
            name, ring = "NCCL", os.environ.get("NCCL_ALGO", "").lower() == "ring"
        elif hvd.mpi_enabled():
            algorithm = os.environ.get("OMPI_MCA_coll_tuned_allreduce_algorithm")  # noqa: SIM112
            name, ring = "MPI", algorithm == "4" and _mpi_library().startswith("Open MPI")
        else:
            name, ring = "Gloo", True
        return f"{name} ring" if ring else name


def _start_deadline(limits: Limits, margin: float = 0) -> AbstractContextManager[None]:
    return failure.deadline(
        limits.join + margin,
        f"the other ranks did not all join in {limits.join:g} s. One has not started, or the "
        "hosts cannot reach each other on the chosen interface (docs/clusters.md). If they are "
        "only slow to start, raise train.stall_seconds.",
    )


def _refuse_separate_worlds(launch: Launch) -> None:
    if hvd.size() != launch.size:
        cause = (
            f"{launch.launcher} does not match the MPI that Horovod was built with (srun "
            "needs --mpi=pmix)"
            if hvd.mpi_built()
            else "Horovod was built without MPI"
        )
        raise InputError(
            f"{launch.launcher} started {launch.size} processes, but Horovod sees "
            f"{hvd.size()}: they would be {launch.size} separate trainings.\n{cause}.\n"
            "Use horovodrun --gloo, or put your MPI on PATH and run: "
            "python -m hvd_detect.build_horovod --mpi"
        )


def _describe_build() -> str:
    built = {"Gloo": hvd.gloo_built(), "MPI": hvd.mpi_built(), "NCCL": hvd.nccl_built()}
    names = ", ".join(name for name in built if built[name])
    library = f" (running on {_mpi_library()})" if hvd.mpi_enabled() else ""
    return f"{metadata.version('horovod')} with {names}{library}"


def _large_into(buffers: list[memoryview]) -> Callable[[pickle.PickleBuffer], bool]:
    def keep_in_line(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _PIECE_BYTES:
            return True
        buffers.append(buffer.raw())
        return False

    return keep_in_line


def _received(values: np.ndarray, root: int) -> np.ndarray:
    return hvd.broadcast(tf.constant(values), root, name=f"object_{values.dtype}").numpy()


def _pickled(value: Any) -> np.ndarray:
    return np.frombuffer(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), np.uint8)


def _mpi_library() -> str:
    return _mpi().Get_library_version().strip().splitlines()[0].partition(",")[0]


def _abort_mpi(status: int) -> None:
    """srun, unlike mpirun, leaves the other ranks running when one exits."""
    _mpi().COMM_WORLD.Abort(status)


def _mpi() -> Any:
    import mpi4py

    # Horovod starts and ends MPI.
    mpi4py.rc.initialize = mpi4py.rc.finalize = False
    from mpi4py import MPI

    return MPI
