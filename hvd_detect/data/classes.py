"""Renames, merges and renumbers a split's classes. Classes are always matched by name."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from hvd_detect.config.schema import DataConfig
from hvd_detect.data.example import Split
from hvd_detect.data.formats.coco import BRUSHED
from hvd_detect.errors import InputError, suggestion


def with_classes(split: Split, classes: Sequence[str]) -> Split:
    """Renumbers the labels to follow `classes`. Boxes of other classes are dropped."""
    if split.classes == tuple(classes):
        return split
    label_of = {name: label for label, name in enumerate(classes)}
    new_label = np.array([label_of.get(name, -1) for name in split.classes], np.int32)
    objects = split.examples.objects._replace(labels=new_label[split.examples.objects.labels])
    examples = split.examples.with_objects(objects.where(objects.labels >= 0))
    ids = {key: int(new_label[old]) for key, old in split.label_of_id.items()}
    known_ids = {key: label for key, label in ids.items() if label >= 0}
    return replace(split, examples=examples, classes=tuple(classes), label_of_id=known_ids)


def as_learnt(split: Split, config: DataConfig, kept: Sequence[str] = ()) -> Split:
    """The split with `data.crowds` applied, and without its parents, but for those `kept`."""
    if config.crowds == "learn":
        objects = split.examples.objects
        examples = split.examples.with_objects(objects._replace(crowd=np.zeros_like(objects.crowd)))
        problems = tuple(each for each in split.problems if each.kind != BRUSHED)
        split = replace(split, examples=examples, problems=problems)
    # A setting may name one.
    dropped = set(split.parents).difference(kept, config.leave_out or (), config.rename)
    return with_classes(split, [name for name in split.classes if name not in dropped])


def renamed(split: Split, config: DataConfig) -> Split:
    """The split after `data.leave_out` and `data.rename`, which both use the data's own names."""
    if not (config.leave_out or config.rename):
        return split
    split = with_classes(split, [x for x in split.classes if x not in (config.leave_out or ())])
    if split.whole_images:
        split = split.where(split.examples.object_counts > 0)
    names = tuple(config.rename.get(name, name) for name in split.classes)
    return with_classes(replace(split, classes=names), list(dict.fromkeys(names)))


def check_names(config: DataConfig, splits: Iterable[Split]) -> None:
    """Raises if those two settings name a class that none of the splits has."""
    known = list({name: 0 for split in splits for name in split.classes})
    for key, names in (("data.rename", config.rename), ("data.leave_out", config.leave_out or ())):
        for name in names:
            if name not in known:
                raise InputError(
                    f'{key}: the data has no class "{name}".{suggestion(name, known)}\n'
                    f"It has: {', '.join(known)}"
                )
    for name in config.leave_out or ():
        if name in config.rename:
            raise InputError(f'"{name}" is in both data.rename and data.leave_out. Keep one.')
    if known and set(known) <= set(config.leave_out or ()):
        raise InputError("data.leave_out names every class of the data. Keep at least one.")
