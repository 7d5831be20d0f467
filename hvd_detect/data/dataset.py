"""The checked training and validation splits of a run, with one list of classes."""

import shlex
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hvd_detect import console
from hvd_detect.config.schema import DataConfig, Targets
from hvd_detect.data.checks.faults import UNREADABLE, find_problems, unknown_classes
from hvd_detect.data.example import Split
from hvd_detect.data.formats.layouts import scored_source, sources_of
from hvd_detect.data.formats.sources import Source
from hvd_detect.data.loading.unreadable import most_allowed
from hvd_detect.data.problems import Problem, stop_at_errors, warn_briefly
from hvd_detect.errors import InputError


@dataclass(frozen=True)
class Dataset:
    train: Split
    val: Split | None

    @cached_property
    def order_checksum(self) -> int:
        """A checksum of the training images' ids, which the stream's positions stand for."""
        return zlib.crc32("\0".join(self.train.examples.ids).encode(errors="surrogatepass"))


def load_dataset(config: DataConfig, targets: Targets, resuming: bool = False) -> Dataset:
    sources = sources_of(config)
    if "train" not in sources:
        raise InputError(f"{config.path} has {' and '.join(sources)} data, but no train split.")
    splits = {name: source.read() for name, source in sources.items() if name != "test"}
    arguments = [str(config.path), *(["--val", config.val] if config.val else [])]
    problems = find_problems(splits, thorough=False)
    # What a run puts up with must not stop its requeue.
    allowed = most_allowed(len(splits["train"].examples), config.max_unreadable)
    if resuming and sum(each.kind == UNREADABLE for each in problems) <= allowed:
        problems = [x._replace(severity="warning") if x.kind == UNREADABLE else x for x in problems]
    splits = _accepted(splits, problems, arguments, targets)
    train, val = splits["train"], splits.get("val")
    if val:
        return Dataset(train, with_classes(val, train.classes))
    return Dataset(*_hold_out(train, config.holdout, sources.get("test")))


def load_for_scoring(
    config: DataConfig, data: str | None, classes: Sequence[str], targets: Targets
) -> Split:
    """The split at `data`, or else the one that a run with this config is scored on."""
    path = data or config.val
    source = scored_source(path, config.label_map) if path else sources_of(config).get("val")
    split = source.read() if source else load_dataset(config, targets).val
    if split is None:
        raise InputError(f"{config.path} has no validation split. Name one with --data.")
    problems = find_problems({"val": split}, thorough=False) if source else []
    problems += unknown_classes(split, classes)
    split = _accepted({"val": split}, problems, [path or str(config.path)], targets)["val"]
    return with_classes(split, classes)


def with_classes(split: Split, classes: Sequence[str]) -> Split:
    """Renumber the labels to follow `classes`, by name. Boxes of other classes are dropped."""
    if split.classes == tuple(classes):
        return split
    label_of = {name: label for label, name in enumerate(classes)}
    new_label = np.array([label_of.get(name, -1) for name in split.classes], np.int32)
    objects = split.examples.objects._replace(labels=new_label[split.examples.objects.labels])
    examples = split.examples.with_objects(objects.where(objects.labels >= 0))
    ids = {key: int(new_label[old]) for key, old in split.label_of_id.items()}
    known_ids = {key: label for key, label in ids.items() if label >= 0}
    return replace(split, examples=examples, classes=tuple(classes), label_of_id=known_ids)


def check_masks(split: Split) -> None:
    objects = split.examples.objects
    has_mask = objects.outline_keys.any(axis=1)
    lacking = objects.image[~has_mask & ~objects.ignored]
    if len(lacking) and not has_mask.any():
        raise InputError(
            f"{split.source} has no masks. They come from COCO's `segmentation`, YOLO's polygons "
            "or a record's image/object/mask; for boxes alone, use model.type=faster_rcnn."
        )
    if len(lacking):
        console.warn(
            f"{split.source}: {len(lacking)} objects have no mask, the first in "
            f"{split.examples[lacking[0]].name}. They count as boxes only."
        )


def _check_kind(split: Split, targets: Targets) -> None:
    if split.whole_images and targets != "classes":
        raise InputError(
            f"{split.source} has a class for each image, but no annotations with boxes were found. "
            "To train a classifier on it, add --config classifier_r18_small."
        )
    if targets == "classes" and len(split.examples) and not split.whole_images:
        raise InputError(
            f"{split.source} is annotated with boxes. A classifier needs a folder for each class, "
            "or TF-slim's records. For a detector, add --config retinanet_r18_small."
        )


def _accepted(
    splits: Mapping[str, Split], problems: list[Problem], arguments: list[str], targets: Targets
) -> dict[str, Split]:
    """Stops at any error, says what was mended, and drops what no rank needs."""
    masks = targets == "masks"
    in_reading = [problem for split in splits.values() for problem in split.problems]
    stop_at_errors([*in_reading, *problems], shlex.join(arguments), masks)
    for split in splits.values():
        _check_kind(split, targets)
        warn_briefly(split.problems, split.source)
        if masks:
            check_masks(split)
    warn_briefly(problems, arguments[0])
    return {
        name: replace(
            split,
            examples=split.examples if masks else split.examples.without_outlines(),
            problems=(),
            made_from=(),
        )
        for name, split in splits.items()
    }


def _hold_out(split: Split, fraction: float, test: Source | None) -> tuple[Split, Split | None]:
    ids = split.examples.ids
    count = min(round(fraction * len(ids)), len(ids) - 1)
    fix = f"To score on the test split, add --val {test.name}" if test else "Name one with --val."
    if count < 1:
        console.warn(f"{split.source} has no validation split, so nothing is scored. {fix}")
        return split, None
    # By id and not by the run's seed, so that runs can be compared.
    draws = [zlib.crc32(id.encode(errors="surrogatepass")) for id in ids]
    held = np.zeros(len(ids), bool)
    held[np.argsort(draws, kind="stable")[:count]] = True
    console.warn(
        f"{split.source} has no validation split, so {count} of its images are held out "
        f"(data.holdout). {fix}"
    )
    return split.where(~held), split.where(held)
