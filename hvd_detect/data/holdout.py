"""Chooses the training images that are scored instead, where a set has no validation split."""

import shlex
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hvd_detect.data.discovery.sources import Source
from hvd_detect.data.example import Split
from hvd_detect.data.file_keys import checksum, file_keys, possible_keys
from hvd_detect.system import console

# A rule takes the images' ids and file keys, and returns the indices of those that are held out.
Rule = Callable[[Sequence[str], Sequence[str]], Sequence[int]]
# What a run remembers of one dataset's holdout: the images' names, or a rule that finds them.
Remembered = tuple[str, ...] | Rule

# This prefix marks a name as an image's id. No file key starts with it.
_BY_ID = "/id/"


class Holdout(NamedTuple):
    """The images that are held out of one dataset."""

    chosen: np.ndarray  # [images], bool
    names: tuple[str, ...]  # the names by which `recall` finds the same images again


def draw(split: Split, fraction: float) -> Holdout:
    """Holds out a fraction of the images, together with their copies unless that would take all.

    The choice follows from the files' names and not the run's seed, so that runs can be compared.
    """
    keys = file_keys(split.examples)
    order = np.argsort(list(map(checksum, keys)), kind="stable")
    count = max(min(round(fraction * len(keys)), len(keys) - 1), 0)
    drawn = order[:count].tolist()
    with_copies = _with_copies(keys, drawn)
    leaves_nothing = len(with_copies) == len(keys)
    return _holdout_of(split, drawn if leaves_nothing else with_copies)


def recall(split: Split, remembered: Remembered) -> Holdout:
    """Finds the images that a run has held out before. It may have trained on any other."""
    examples = split.examples
    if callable(remembered):
        return _holdout_of(split, remembered(examples.ids, file_keys(examples)))
    wanted = set(remembered)
    names_by_image = [
        (*keys, _BY_ID + id) for keys, id in zip(possible_keys(examples), examples.ids, strict=True)
    ]
    chosen = np.array([not wanted.isdisjoint(names) for names in names_by_image], bool)
    if missing := wanted.difference(name for names in names_by_image for name in names):
        console.warn(
            f"{split.source} has lost {len(missing)} of the {len(wanted)} images that the run held "
            f"out, such as {min(missing).removeprefix(_BY_ID)}. Its scores are not comparable with "
            "earlier ones."
        )
    return Holdout(chosen, remembered)


def announce(split: Split, holdout: Holdout, test: Source | None) -> None:
    """Warns that the split has no validation data, and says what is done instead."""
    fix = "Name one with --val."
    if test:
        fix = f"To score on the test split, add --val {shlex.quote(test.name)}"
    count = holdout.chosen.sum()
    effect = f"{count} of its images are held out (data.holdout)" if count else "it is not scored"
    console.warn(f"{split.source} has no validation split, so {effect}. {fix}")


def _holdout_of(split: Split, indices: Sequence[int]) -> Holdout:
    """Holds out these images, and chooses the names by which a run remembers them.

    Their file keys are best, since those outlast a new export. Their ids are used if the keys would
    also match copies that are not held out.
    """
    keys = file_keys(split.examples)
    indices = sorted(indices)
    chosen = np.zeros(len(keys), bool)
    chosen[indices] = True
    if _with_copies(keys, indices) == indices:
        names = [keys[index] for index in indices]
    else:
        names = [_BY_ID + split.examples.ids[index] for index in indices]
    return Holdout(chosen, tuple(dict.fromkeys(names)))


def _with_copies(keys: Sequence[str], indices: Sequence[int]) -> list[int]:
    """Those indices, and the indices of all images that share a file key with one of them."""
    wanted = {keys[index] for index in indices}
    return [index for index, key in enumerate(keys) if key in wanted]
