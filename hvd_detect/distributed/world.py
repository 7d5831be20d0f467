"""The ranks of a job, as the rest of the package sees them."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import tensorflow as tf

from hvd_detect.distributed import placement
from hvd_detect.distributed.stalls import Activity, Kind, Limits
from hvd_detect.errors import ExplainedError
from hvd_detect.system import console

Value = TypeVar("Value")


class World:
    """A single process, which needs no Horovod. Every rank must make the same calls, in order."""

    backend = "no all-reduce"
    build = "not in use"
    # Whether Horovod was built with this release's patches.
    build_is_current = True
    with_nccl = False
    # Whether an all-reduce returns once it is queued on a GPU, which may be before it has begun.
    queues_sums = False
    # Names an elastic job, whose ranks come and go.
    elastic_job: str | None = None
    # Whether the launcher has offered more hosts, or wants some back. Only rank 0 is told.
    hosts_changed = False

    def __init__(self, local: placement.Placement, limits: Limits) -> None:
        self.rank, self.size, self.local_rank, self.local_size = 0, 1, 0, 1
        self.placement, self.placements, self.limits = local, [local], limits
        self._serials = itertools.count()
        self.activity = Activity("setting up", "slow", next(self._serials))

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    @property
    def hosts(self) -> list[str]:
        """The name of each rank's host."""
        return [each.host for each in self.placements]

    def broadcast(self, value: Value, root: int = 0) -> Value:
        """The root's value, on every rank."""
        return value

    def gather(self, value: Value) -> list[Value]:
        """Each rank's value, on every rank."""
        return [value]

    def sum(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        """The sum over the ranks, in a graph. `name` is the same on each, and used once a step."""
        return tensor

    def distribute(self, optimizer: tf.compat.v1.train.Optimizer) -> tf.compat.v1.train.Optimizer:
        """An optimizer whose `compute_gradients` gives the sum over the ranks."""
        return optimizer

    def confirm(self, sums: list[tf.Tensor]) -> list[tf.Tensor]:
        """In a graph, what an update must wait for, besides those sums."""
        return []

    def record_timeline(self, path: Path | None) -> None:
        """Rank 0 writes each collective's phases there, until it is given no path."""

    def survives(self, error: Exception) -> bool:
        """Whether that was the loss of a rank, after which `regroup` lets the rest go on."""
        return False

    @property
    def lost_a_rank(self) -> bool:
        return False

    @property
    def is_first_survivor(self) -> bool:
        """Whether this rank should save for the job, before it regroups. At most one should."""
        return self.is_chief

    def regroup(self) -> None:
        """Meet the ranks that the job has now. This one's number may change."""

    @contextmanager
    def doing(self, label: str, kind: Kind = "slow") -> Iterator[None]:
        """Tells the heartbeat what to expect of this rank, and what to say if it is stuck."""
        outer, self.activity = self.activity, Activity(label, kind, next(self._serials))
        try:
            yield
        finally:
            self.activity = outer._replace(serial=next(self._serials))

    def from_chief(self, work: Callable[[], Value], label: str = "setting up") -> Value:
        """Do the work on rank 0 alone; every rank gets its result, or its explained error."""
        outcome: Value | ExplainedError | None = None
        if self.is_chief:
            try:
                with self.doing(label):
                    outcome = work()
            except ExplainedError as error:
                outcome = error
        outcome = self.broadcast(outcome)
        if isinstance(outcome, ExplainedError):
            raise outcome
        return outcome  # type: ignore[return-value]

    def check_devices(self) -> None:
        for warning in placement.review(self.placements, self.with_nccl):
            if self.is_chief:
                console.warn(warning)
