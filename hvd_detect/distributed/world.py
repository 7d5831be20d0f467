"""The ranks of a job, as the rest of the package sees them."""

from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

import tensorflow as tf

from hvd_detect import console
from hvd_detect.distributed import placement
from hvd_detect.distributed.devices import take_devices
from hvd_detect.errors import ExplainedError

Value = TypeVar("Value")


class World:
    """A single process, which needs no Horovod. Every rank must make the same calls, in order."""

    backend = "no all-reduce"
    with_nccl = False

    def __init__(self, rank: int = 0, size: int = 1, local: tuple[int, int] = (0, 1)) -> None:
        self.rank, self.size = rank, size
        self.placement = take_devices(rank, *local)

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    @cached_property
    def placements(self) -> list[placement.Placement]:
        return self.gather(self.placement)

    def broadcast(self, value: Value) -> Value:
        """Rank 0's value, on every rank."""
        return value

    def gather(self, value: Value) -> list[Value]:
        """Each rank's value, on every rank."""
        return [value]

    def distribute(self, optimizer: tf.compat.v1.train.Optimizer) -> tf.compat.v1.train.Optimizer:
        """An optimizer whose `compute_gradients` gives the sum over the ranks."""
        return optimizer

    def from_chief(self, work: Callable[[], Value]) -> Value:
        """Do the work on rank 0 alone; every rank gets its result, or its explained error."""
        outcome: Value | ExplainedError | None = None
        if self.is_chief:
            try:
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
