"""The checked training and validation splits of a run, with one list of classes."""

import shlex
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hvd_detect import console
from hvd_detect.config.schema import DataConfig, Targets
from hvd_detect.data.checks.faults import UNREADABLE, find_problems, unknown_classes
from hvd_detect.data.classes import check_names, renamed, with_classes
from hvd_detect.data.example import Split
from hvd_detect.data.formats.layouts import find_splits, scored_source
from hvd_detect.data.formats.sources import Source, Sources
from hvd_detect.data.joining import join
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


class CheckedData:
    """A config's datasets, read and checked as far as is possible before the model is known."""

    def __init__(self, config: DataConfig, resuming: bool = False) -> None:
        self._config, self._sets = config, _find_sets(config)
        trains = [sources["train"].read() for sources in self._sets]
        vals = [source.read() for source in _val_sources(config, self._sets)]
        check_names(config, [*trains, *vals])
        self._trains, self._vals = ([renamed(x, config) for x in each] for each in (trains, vals))
        self.train = join(self._trains)  # with the images that will be held out
        self._val = join(self._vals) if vals else None
        splits = {"train": self.train} | ({"val": self._val} if self._val else {})
        is_val_whole = bool(config.val) or len(vals) == len(trains)
        problems = find_problems(splits, thorough=False, is_val_whole=is_val_whole)
        # What a run puts up with must not stop its requeue.
        allowed = most_allowed(len(self.train.examples), config.max_unreadable)
        if resuming and sum(each.kind == UNREADABLE for each in problems) <= allowed:
            problems = [
                x._replace(severity="warning") if x.kind == UNREADABLE else x for x in problems
            ]
        self._problems = problems
        self._arguments = [str(config.path), *(["--val", config.val] if config.val else [])]
        if config.more:
            self._arguments = ["EACH_DATASET"]

    def stop_at_errors(self) -> None:
        """Raises what would stop any model that learns from boxes."""
        _stop_at_errors([*self._trains, *self._vals], self._problems, self._arguments, "boxes")

    def for_targets(self, targets: Targets) -> Dataset:
        """Stops at any error, says what was mended, and drops what no rank needs."""
        _stop_at_errors([*self._trains, *self._vals], self._problems, self._arguments, targets)
        for split in (*self._trains, *self._vals):
            warn_briefly(split.problems, split.source)
        train = _for_targets(self.train, targets)
        vals = [_for_targets(self._val, targets)] if self._val else []
        warn_briefly(self._problems, train.source if self._config.more else self._arguments[0])
        held = np.concatenate(list(map(self._held_out, self._trains, self._sets)))
        if held.any():
            train, vals = train.where(~held), [*vals, train.where(held)]
        return Dataset(train, with_classes(join(vals), train.classes) if vals else None)

    def _held_out(self, split: Split, sources: Sources) -> np.ndarray:
        """Which of a set's training images are scored instead, if it has no validation split."""
        ids, test = split.examples.ids, sources.get("test")
        held = np.zeros(len(ids), bool)
        if "val" in sources or self._config.val:
            return held
        count = min(round(self._config.holdout * len(ids)), len(ids) - 1)
        fix = (
            f"To score on the test split, add --val {test.name}" if test else "Name one with --val."
        )
        if count < 1:
            console.warn(f"{split.source} has no validation split, so it is not scored. {fix}")
            return held
        # By id and not by the run's seed, so that runs can be compared.
        draws = [zlib.crc32(id.encode(errors="surrogatepass")) for id in ids]
        held[np.argsort(draws, kind="stable")[:count]] = True
        console.warn(
            f"{split.source} has no validation split, so {count} of its images are held out "
            f"(data.holdout). {fix}"
        )
        return held


def load_dataset(config: DataConfig, targets: Targets, resuming: bool = False) -> Dataset:
    return CheckedData(config, resuming).for_targets(targets)


def load_for_scoring(
    config: DataConfig, data: str | None, classes: Sequence[str], targets: Targets
) -> Split:
    """The split at `data`, or else the one that a run with this config is scored on."""
    config = replace(config, val=data, more_val=None) if data else config
    if not (config.val or config.path):
        raise InputError("this model has no data of its own. Name some to score on, with --data.")
    # With validation data of its own, a run is scored without its training data.
    sets = [] if config.val else _find_sets(config)
    if all("val" in sources for sources in sets):
        split = join([renamed(source.read(), config) for source in _val_sources(config, sets)])
        problems = find_problems({"val": split}, thorough=False)
    elif held_out := load_dataset(config, targets).val:
        split, problems = held_out, []
    else:
        raise InputError(f"{config.path} has no validation split. Name one with --data.")
    problems += unknown_classes(split, classes)
    path = config.val or str(config.path)
    _stop_at_errors([split], problems, [path], targets)
    warn_briefly(split.problems, split.source)
    warn_briefly(problems, path)
    return with_classes(_for_targets(split, targets), classes)


def _find_sets(config: DataConfig) -> list[Sources]:
    assert config.path is not None
    paths, sets = [config.path, *(config.more or ())], []
    for path in paths:
        if paths.count(path) > 1:
            raise InputError(f"{path} is given twice as training data. Give it once.")
        sets.append(find_splits(path, config.label_map))
        if "train" not in sets[-1]:
            raise InputError(f"{path} has {' and '.join(sets[-1])} data, but no train split.")
    return sets


def _val_sources(config: DataConfig, sets: Sequence[Sources]) -> list[Source]:
    if config.val:
        return [scored_source(x, config.label_map) for x in (config.val, *(config.more_val or ()))]
    return [sources["val"] for sources in sets if "val" in sources]


def check_masks(split: Split) -> None:
    objects = split.examples.objects
    has_mask = objects.outline_keys.any(axis=1)
    lacking = objects.image[~has_mask & ~objects.ignored]
    if len(lacking) and not has_mask.any():
        raise InputError(
            f"{split.source} has no masks. They come from COCO's `segmentation`, YOLO's polygons "
            "or a record's image/object/mask; for boxes alone, use model.type=faster_rcnn or gfl."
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
            "or TF-slim's records. For a detector, add --config auto_small."
        )


def _stop_at_errors(
    splits: Sequence[Split], problems: list[Problem], arguments: list[str], targets: Targets
) -> None:
    in_reading = [problem for split in splits for problem in split.problems]
    stop_at_errors([*in_reading, *problems], shlex.join(arguments), masks=targets == "masks")
    for split in splits:
        _check_kind(split, targets)


def _for_targets(split: Split, targets: Targets) -> Split:
    if targets == "masks":
        check_masks(split)
    examples = split.examples if targets == "masks" else split.examples.without_outlines()
    return replace(split, examples=examples, problems=(), made_from=())
