"""Carries the weights of classes over to another list of classes, by name."""

import re
from collections.abc import Sequence

import numpy as np

from hvd_detect.models.model import ClassAxis

# In logits: how far a new class starts below the mean of the known ones.
_HANDICAP = 2.0


def respelled(old_classes: Sequence[str], new_classes: Sequence[str]) -> list[str]:
    """The old names, spelt as the new ones are where only capitals or separators differ."""

    def plain(name: str) -> str:
        return re.sub(r"[\s_-]", "", name.casefold())

    spelling = {plain(name): name for name in new_classes if name not in old_classes}
    return [x if x in new_classes else spelling.get(plain(x), x) for x in old_classes]


def carry_over(
    name: str,
    stored: np.ndarray,
    fresh: np.ndarray,
    axis: ClassAxis,
    old_classes: Sequence[str],
    new_classes: Sequence[str],
) -> np.ndarray | None:
    """The variable `name` for the new classes, or None if its shapes do not follow `axis`."""
    old_count, new_count = (len(each) + axis.background for each in (old_classes, new_classes))
    groups, spare = divmod(stored.shape[-1] if stored.ndim else 0, old_count * axis.values)
    new_shape = (*stored.shape[:-1], groups * new_count * axis.values)
    if spare or fresh.shape != new_shape or (groups > 1 and not axis.per_anchor):
        return None
    old = stored.reshape(-1, old_count, axis.values)
    new = fresh.reshape(-1, new_count, axis.values).copy()
    if axis.softmax:
        # A new class must not take probability from the known ones before it has learnt anything.
        new += old.mean(axis=1, keepdims=True) - (_HANDICAP if name.endswith("/bias") else 0)
    label_of = {each: label for label, each in enumerate(old_classes)}
    for label, each in enumerate(new_classes):
        if each in label_of:
            new[:, label] = old[:, label_of[each]]
    if axis.background:
        new[:, -1] = old[:, -1]
    return new.reshape(new_shape)
