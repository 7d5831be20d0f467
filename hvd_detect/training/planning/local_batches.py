"""Divides a step's images into local batches, one for each rank, and those into passes.

No division parts a ghost norm's group. Every rank gets the same times from the all-reduce, and so
balancing by speed comes to the same answer on each.
"""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hvd_detect.config.schema import Config, TrainConfig
from hvd_detect.errors import InputError
from hvd_detect.models.registry import ghost_group_size, has_norm
from hvd_detect.system import console

_FIRST_WINDOW, _LONGEST_WINDOW = 8, 128
_STRAGGLING = 1.25
_NOISE_SECONDS = 0.01
# A new division costs a compilation.
_LEAST_GAIN = 1.08


class KeptBatch(NamedTuple):
    """What a resumed or elastic job carries from one set of ranks to the next."""

    global_batch: int
    largest_pass: int


def divide_step(
    config: Config, ranks: int, kept: KeptBatch | None, elastic: bool = False
) -> tuple[tuple[int, ...], int | None]:
    """Each rank's local batch, and the most images in a pass."""
    train, group = config.train, ghost_group_size(config.model)
    is_sync = has_norm(config.model, "sync")
    if is_sync:
        _refuse_with_sync_norm(train)
    batches = divide_batch(train, ranks, kept.global_batch if kept else None, group)
    _require_whole_groups("train.micro_batch", train.micro_batch or 0, group)
    # A host that joins an elastic job must not end it.
    if group > 1 and 0 in batches and not elastic:
        sizes = [x for x in range(2, sum(batches) // ranks + 1) if sum(batches) % x == 0]
        smaller = f"model.ghost_size={sizes[-1]}, " if sizes else ""
        raise InputError(
            f"a global batch of {sum(batches)} makes {sum(batches) // group} groups of "
            f"model.ghost_size={group}, too few for {ranks} ranks. Set {smaller}"
            f"train.global_batch={ranks * group} or model.norm=sync, or start fewer ranks."
        )
    if idle := batches.count(0):
        console.warn(
            f"a global batch of {sum(batches)} leaves {idle} of {len(batches)} ranks idle. "
            "Raise train.global_batch, or start fewer ranks."
        )
    return batches, train.micro_batch or (kept.largest_pass if kept and not is_sync else None)


def divide_batch(
    config: TrainConfig, ranks: int, kept_batch: int | None = None, group: int = 1
) -> tuple[int, ...]:
    asked = config.batch_per_rank
    if isinstance(asked, tuple) and len(asked) == ranks and kept_batch in (None, sum(asked)):
        batches = asked
    elif total := kept_batch or config.global_batch:
        _require_whole_groups("train.global_batch", total, group)
        each, more = divmod(total // group, ranks)
        batches = tuple((each + (rank < more)) * group for rank in range(ranks))
    elif isinstance(asked, int):
        batches = (asked,) * ranks
    else:
        raise InputError(
            f"train.batch_per_rank lists {len(asked or ())} sizes, but there are {ranks} ranks. "
            "Give one per rank, or a single number."
        )
    for local_batch in batches:
        _require_whole_groups("train.batch_per_rank", local_batch, group)
    return batches


def divide_into_passes(
    local_batch: int, micro_batch: int | None, group: int = 1
) -> tuple[int, int]:
    """The number of passes and the images in each. Spare places are filled, and weigh nothing."""
    groups = max(local_batch // group, 1)
    passes = math.ceil(groups / (micro_batch // group if micro_batch else groups))
    return passes, math.ceil(groups / passes) * group


def _require_whole_groups(key: str, images: int, group: int) -> None:
    if images % group:
        raise InputError(
            f"{key} is {images}, which would part a group of model.ghost_size={group} images. "
            f"Set it to a multiple, such as {images + -images % group}."
        )


def _refuse_with_sync_norm(train: TrainConfig) -> None:
    excluded = {
        "train.micro_batch=none": train.micro_batch,
        "train.xla=false": train.xla is True,
        "train.balance=false": train.balance,
    }
    if fixes := [fix for fix, is_set in excluded.items() if is_set]:
        raise InputError(
            "under a sync norm, the ranks meet at every layer of a single pass. "
            f"Set {' and '.join(fixes)}, or use model.norm=ghost."
        )


class StepTimes:
    """Collects steps into windows, short at first and then ever longer."""

    def __init__(self) -> None:
        self._steps: list[np.ndarray] = []
        self._window = _FIRST_WINDOW

    def add(self, seconds: np.ndarray) -> np.ndarray | None:
        """Each rank's usual time, when a window is full. A rank that compiled gives zero."""
        if seconds.all():
            self._steps.append(seconds)
        if len(self._steps) < self._window:
            return None
        usual, self._steps = np.median(self._steps, axis=0), []
        self._window = min(2 * self._window, _LONGEST_WINDOW)
        return usual


def find_straggler(seconds: np.ndarray) -> tuple[int, float] | None:
    """The rank that the others wait for, and how many times as long as theirs its work takes."""
    if len(seconds) < 2:
        return None
    rank = int(seconds.argmax())
    others = float(np.median(np.delete(seconds, rank)))
    slow = seconds[rank] > max(_STRAGGLING * others, others + _NOISE_SECONDS)
    return (rank, float(seconds[rank] / others)) if slow else None


def balanced_batches(
    batches: Sequence[int], seconds: Sequence[float], micro_batch: int, group: int = 1
) -> tuple[int, ...] | None:
    """The division of the same global batch with the shortest step, if it is clearly shorter."""

    def expected(rank: int, local_batch: int) -> float:
        now, then = (
            math.prod(divide_into_passes(each, micro_batch, group))
            for each in (batches[rank], local_batch)
        )
        return seconds[rank] * then / now

    ranks = range(len(batches))
    best = [0 for _ in ranks]
    # Each group goes where it would be finished first. One is free: it replaces a filler.
    offers = [(0.0, rank) for rank in ranks]
    for _ in range(sum(batches) // group):
        rank = offers[0][1]
        best[rank] += group
        heapq.heapreplace(offers, (expected(rank, best[rank] + group), rank))
    longest = max(expected(rank, best[rank]) for rank in ranks)
    return tuple(best) if longest * _LEAST_GAIN < max(seconds) else None
