"""The checked training and validation splits of a run, with one list of classes."""

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np

from hvd_detect import console
from hvd_detect.config.schema import DataConfig
from hvd_detect.data.example import Example, Split
from hvd_detect.data.images import check_header
from hvd_detect.data.layouts import find_splits
from hvd_detect.errors import InputError, suggestion

_HEADERS_CHECKED = 1000


@dataclass(frozen=True)
class Dataset:
    train: Split
    val: Split | None


def load_dataset(config: DataConfig, masks: bool) -> Dataset:
    train, val = _read_splits(config)
    assert train is not None
    if not any((~example.ignored).any() for example in train.examples):
        raise InputError(f"{train.source} has no boxes to learn from.")
    val = with_classes(val, train.classes) if val else None
    for split in (train, val):
        if split:
            check_split(split, masks)
    return Dataset(train, val)


def load_validation(config: DataConfig) -> Split:
    """The split that a run with this config is scored on."""
    _, val = _read_splits(config, need_train=False)
    if val is None:
        raise InputError(f"{config.path} has no validation split. Name one with --data.")
    return val


def read_for_scoring(path: str) -> Split:
    """The `val` split of a dataset, or else its `test` split, or else all of it."""
    readers = find_splits(path)
    return next(readers[name] for name in ("val", "test", "train") if name in readers)()


def with_classes(split: Split, classes: Sequence[str]) -> Split:
    """Renumber the labels to follow `classes`, matched by name."""
    if split.classes == tuple(classes):
        return split
    new_label = np.array([classes.index(n) if n in classes else -1 for n in split.classes], int)
    counts = Counter(label for example in split.examples for label in example.labels.tolist())
    unknown = [label for label in counts if new_label[label] < 0]
    if unknown and len(unknown) == len(counts):
        raise InputError(
            f"{split.source} has none of the model's classes ({', '.join(classes)}); "
            f"it has {', '.join(split.classes)}. Classes are matched by name."
        )
    for label in unknown:
        name = split.classes[label]
        console.warn(
            f'{split.source}: class "{name}" is not among those trained, so its '
            f"{counts[label]} boxes are not scored.{suggestion(name, classes)}"
        )
    examples = [_relabelled(example, new_label) for example in split.examples]
    ids = {key: int(new_label[old]) for key, old in split.label_of_id.items()}
    known_ids = {key: label for key, label in ids.items() if label >= 0}
    return replace(split, examples=examples, classes=tuple(classes), label_of_id=known_ids)


def check_split(split: Split, masks: bool) -> None:
    """Find what would stop a run later, and say what the reader mended."""
    if not split.examples:
        raise InputError(f"{split.source} lists no images.")
    files = [example.image for example in split.examples if isinstance(example.image, Path)]
    if missing := [file for file in files if not file.is_file()]:
        raise InputError(
            f"{split.source}: {len(missing)} of {len(files)} images are missing, the first at "
            f"{missing[0]}. Put them there, or correct their names."
        )
    for example in split.examples[:: 1 + len(split.examples) // _HEADERS_CHECKED]:
        check_header(example)
    if masks:
        check_masks(split)
    report_mended(split)


def report_mended(split: Split) -> None:
    for what, count in split.mended.items():
        console.warn(f"{split.source}: {count} {'box' if count == 1 else 'boxes'} {what}")


def check_masks(split: Split) -> None:
    if faults := split.mask_faults:
        raise InputError(
            faults[0] + f" {len(faults) - 1} more masks are faulty." * (len(faults) > 1)
        )
    lacking = [
        example.name
        for example in split.examples
        for outline in compress(example.outlines, ~example.ignored)
        if outline is None
    ]
    if lacking and all(each is None for example in split.examples for each in example.outlines):
        raise InputError(
            f"{split.source} has no masks. They come from COCO's `segmentation`; "
            "for boxes alone, use model.type=faster_rcnn."
        )
    if lacking:
        console.warn(
            f"{split.source}: {len(lacking)} objects have no mask, the first in {lacking[0]}. "
            "They count as boxes only."
        )


def _read_splits(config: DataConfig, need_train: bool = True) -> tuple[Split | None, Split | None]:
    assert config.path is not None
    readers = find_splits(config.path) if need_train or not config.val else {}
    val = read_for_scoring(config.val) if config.val else None
    if val is None and "val" in readers:
        val = readers["val"]()
    if val and not need_train:
        return None, val
    if "train" not in readers:
        raise InputError(f"{config.path} has {' and '.join(readers)} data, but no train split.")
    train = readers["train"]()
    return (train, val) if val else _hold_out(train, config.holdout)


def _hold_out(split: Split, share: float) -> tuple[Split, Split | None]:
    count = min(round(share * len(split.examples)), len(split.examples) - 1)
    if count < 1:
        console.warn(f"{split.source} has no validation split, so nothing is scored.")
        return split, None
    # By id and not by the run's seed, so that runs can be compared.
    held = set(sorted(split.examples, key=lambda each: zlib.crc32(each.id.encode()))[:count])
    console.warn(
        f"{split.source} has no validation split, so {count} of its images are held out "
        "(data.holdout). Name one with --val."
    )
    train = [example for example in split.examples if example not in held]
    val = [example for example in split.examples if example in held]
    return replace(split, examples=train), replace(split, examples=val, mended=Counter())


def _relabelled(example: Example, new_label: np.ndarray) -> Example:
    labels = new_label[example.labels].astype(np.int32)
    keep = labels >= 0
    return replace(
        example,
        boxes=example.boxes[keep],
        labels=labels[keep],
        areas=example.areas[keep],
        crowd=example.crowd[keep],
        difficult=example.difficult[keep],
        outlines=tuple(compress(example.outlines, keep)),
    )
