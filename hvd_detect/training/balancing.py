"""Finds a rank that is slower than the others, and divides the global batch by speed.

Every rank gets the same times from the all-reduce, and so comes to the same answer.
"""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hvd_detect.training.planning.local_batches import divide_into_passes

# In steps.
_FIRST_WINDOW = 8
_LONGEST_WINDOW = 128
# A straggler takes this many times as long as the others, and longer by more than the noise.
_STRAGGLING = 1.25
_NOISE_SECONDS = 0.01
# A new division costs a compilation.
_LEAST_GAIN = 1.08


class Straggler(NamedTuple):
    rank: int
    slowness: float  # how many times as long as the others' its work takes


class StepTimes:
    """Collects steps into windows, short at first and then ever longer."""

    def __init__(self) -> None:
        self._steps: list[np.ndarray] = []
        self._window = _FIRST_WINDOW

    def add(self, seconds: np.ndarray) -> np.ndarray | None:
        """Returns each rank's usual time, when a window is full."""
        # A rank that has compiled, or was not timed, gives zero.
        if seconds.all():
            self._steps.append(seconds)
        if len(self._steps) < self._window:
            return None
        usual = np.median(self._steps, axis=0)
        self._steps = []
        self._window = min(2 * self._window, _LONGEST_WINDOW)
        return usual


def find_straggler(seconds: np.ndarray) -> Straggler | None:
    """Finds the rank that the others wait for, from each rank's usual time."""
    if len(seconds) < 2:
        return None
    rank = int(seconds.argmax())
    others = float(np.median(np.delete(seconds, rank)))
    slow = seconds[rank] > max(_STRAGGLING * others, others + _NOISE_SECONDS)
    return Straggler(rank, float(seconds[rank] / others)) if slow else None


def balanced_batches(
    batches: Sequence[int], seconds: Sequence[float], micro_batch: int, group: int = 1
) -> tuple[int, ...] | None:
    """Returns the division of the global batch with the shortest step, if that is a clear gain."""

    def rows(local_batch: int) -> int:
        return math.prod(divide_into_passes(local_batch, micro_batch, group))

    def expected(rank: int, local_batch: int) -> float:
        return seconds[rank] * rows(local_batch) / rows(batches[rank])

    ranks = range(len(batches))
    best = [0 for _ in ranks]
    # Each group goes where it would be finished first. One is free: it replaces a filler.
    offers = [(0.0, rank) for rank in ranks]
    for _ in range(sum(batches) // group):
        _, rank = offers[0]
        best[rank] += group
        heapq.heapreplace(offers, (expected(rank, best[rank] + group), rank))
    longest = max(expected(rank, best[rank]) for rank in ranks)
    return tuple(best) if longest * _LEAST_GAIN < max(seconds) else None
