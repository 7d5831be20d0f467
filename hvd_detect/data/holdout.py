"""Chooses the training images that are scored instead, where a set has no validation split."""

import shlex
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hvd_detect import console
from hvd_detect.data.example import Split
from hvd_detect.data.file_keys import checksum, file_keys, possible_keys
from hvd_detect.data.formats.sources import Source


class Holdout(NamedTuple):
    chosen: np.ndarray  # [images], bool
    keys: tuple[str, ...] | None  # for the run to keep; None where they would not give this choice


def draw(split: Split, fraction: float, by_id: bool = False) -> Holdout:
    """By file and not by the run's seed, so that runs can be compared. Early runs drew by id."""
    keys, chosen = file_keys(split.examples), np.zeros(len(split.examples), bool)
    draws = np.array(list(map(checksum, split.examples.ids if by_id else keys)))
    order = np.argsort(draws, kind="stable")
    chosen[order[: max(min(round(fraction * len(keys)), len(keys) - 1), 0)]] = True
    held = dict.fromkeys(keys[index] for index in np.flatnonzero(chosen))
    with_copies = np.array([key in held for key in keys], bool)
    if by_id or with_copies.all():
        return Holdout(chosen, tuple(held) if (chosen == with_copies).all() else None)
    return Holdout(with_copies, tuple(held))


def recall(split: Split, kept: Sequence[str]) -> Holdout:
    """The images of those keys. A run may have trained on any other."""
    wanted, by_image = set(kept), possible_keys(split.examples)
    chosen = np.array([not wanted.isdisjoint(keys) for keys in by_image], bool)
    if missing := wanted.difference(key for keys in by_image for key in keys):
        console.warn(
            f"{split.source} has lost {len(missing)} of the {len(wanted)} images that the run held "
            f"out, such as {min(missing)}. Its scores are not comparable with earlier ones."
        )
    return Holdout(chosen, tuple(kept))


def announce(split: Split, holdout: Holdout, test: Source | None) -> None:
    fix = "Name one with --val."
    if test:
        fix = f"To score on the test split, add --val {shlex.quote(test.name)}"
    count = holdout.chosen.sum()
    effect = f"{count} of its images are held out (data.holdout)" if count else "it is not scored"
    console.warn(f"{split.source} has no validation split, so {effect}. {fix}")
