"""Divides a step's images into local batches, one for each rank, and those into passes.

No division parts a ghost norm's group.
"""

import math
from typing import NamedTuple

from hvd_detect.config.schema import Config, TrainConfig
from hvd_detect.errors import InputError
from hvd_detect.models.registry import ghost_group_size, has_norm
from hvd_detect.system import console


class KeptBatch(NamedTuple):
    """What a resumed or elastic job carries from one set of ranks to the next."""

    global_batch: int
    largest_pass: int


class Division(NamedTuple):
    local_batches: tuple[int, ...]  # each rank's
    micro_batch: int | None  # the most images in a pass


def divide_step(
    config: Config, ranks: int, kept: KeptBatch | None, elastic: bool = False
) -> Division:
    train = config.train
    group = ghost_group_size(config.model)
    is_sync = has_norm(config.model, "sync")
    if is_sync:
        _refuse_with_sync_norm(train)
    batches = divide_batch(train, ranks, kept.global_batch if kept else None, group)
    _require_whole_groups("train.micro_batch", train.micro_batch or 0, group)
    # A host that joins an elastic job must not end it.
    if group > 1 and 0 in batches and not elastic:
        _refuse_too_few_groups(sum(batches), group, ranks)
    if idle := batches.count(0):
        console.warn(
            f"a global batch of {sum(batches)} leaves {idle} of {len(batches)} ranks idle. "
            "Raise train.global_batch, or start fewer ranks."
        )
    if kept and not train.micro_batch and not is_sync:
        return Division(batches, kept.largest_pass)
    return Division(batches, train.micro_batch)


def divide_batch(
    config: TrainConfig, ranks: int, kept_batch: int | None = None, group: int = 1
) -> tuple[int, ...]:
    """Returns each rank's local batch. A `kept_batch` is a global batch that overrules config's."""
    asked = config.batch_per_rank
    if isinstance(asked, tuple) and len(asked) == ranks and kept_batch in (None, sum(asked)):
        batches = asked
    elif total := kept_batch or config.global_batch:
        _require_whole_groups("train.global_batch", total, group)
        groups, left_over = divmod(total // group, ranks)
        batches = ((groups + 1) * group,) * left_over + (groups * group,) * (ranks - left_over)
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
    """Returns the number of passes, and the images in each. Spare places weigh nothing."""
    groups = max(local_batch // group, 1)
    groups_in_a_pass = micro_batch // group if micro_batch else groups
    passes = math.ceil(groups / groups_in_a_pass)
    return passes, math.ceil(groups / passes) * group


def _require_whole_groups(key: str, images: int, group: int) -> None:
    if images % group:
        raise InputError(
            f"{key} is {images}, which would part a group of model.ghost_size={group} images. "
            f"Set it to a multiple, such as {math.ceil(images / group) * group}."
        )


def _refuse_too_few_groups(global_batch: int, group: int, ranks: int) -> None:
    sizes = [size for size in range(2, global_batch // ranks + 1) if global_batch % size == 0]
    smaller = f"model.ghost_size={sizes[-1]}, " if sizes else ""
    raise InputError(
        f"a global batch of {global_batch} makes {global_batch // group} groups of "
        f"model.ghost_size={group}, too few for {ranks} ranks. Set {smaller}"
        f"train.global_batch={ranks * group} or model.norm=sync, or start fewer ranks."
    )


def _refuse_with_sync_norm(train: TrainConfig) -> None:
    fixes = []
    if train.micro_batch:
        fixes.append("train.micro_batch=none")
    if train.xla is True:
        fixes.append("train.xla=false")
    if train.balance:
        fixes.append("train.balance=false")
    if fixes:
        raise InputError(
            "under a sync norm, the ranks meet at every layer of a single pass. "
            f"Set {' and '.join(fixes)}, or use model.norm=ghost."
        )
