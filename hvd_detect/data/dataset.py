"""The checked training and validation splits of a run, with one list of classes."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hvd_detect.config.model_schema import Targets
from hvd_detect.config.schema import DataConfig
from hvd_detect.data import holdout
from hvd_detect.data.checks.faults import UNREADABLE, find_problems, unknown_classes
from hvd_detect.data.checks.left_out import left_out
from hvd_detect.data.classes import as_learnt, check_names, renamed, with_classes
from hvd_detect.data.discovery.sources import Source, Sources
from hvd_detect.data.example import Split
from hvd_detect.data.file_keys import checksum, content_checksum
from hvd_detect.data.formats import exif
from hvd_detect.data.formats.layouts import SHAPES, find_splits, require_format, scored_source
from hvd_detect.data.formats.reading import ReadOptions, reading_settings
from hvd_detect.data.holdout import Holdout, Remembered
from hvd_detect.data.joining import join
from hvd_detect.data.keypoints import for_model, with_keypoints
from hvd_detect.data.loading.unreadable import most_allowed
from hvd_detect.data.problems import Problem, stop_at_errors, warn_briefly
from hvd_detect.data.tiles import as_tiles
from hvd_detect.errors import InputError
from hvd_detect.system import console


class DataState(NamedTuple):
    """What a run remembers of its data."""

    classes: Sequence[str]
    holdout: float = 0.0
    held_out: tuple[Remembered, ...] = ()  # of each dataset
    keypoints: Sequence[str] | None = None


@dataclass(frozen=True)
class Dataset:
    train: Split
    val: Split | None
    held_out: tuple[tuple[str, ...], ...] = ()  # the names of each dataset's held-out images

    @cached_property
    def order_checksum(self) -> int:
        """A checksum of the training images' ids, which the stream's positions stand for."""
        return checksum("\0".join(self.train.examples.ids))

    @cached_property
    def train_checksum(self) -> int:
        return content_checksum(self.train)


class CheckedData:
    """A config's datasets, read and checked as far as is possible before the model is known."""

    def __init__(
        self,
        config: DataConfig,
        resuming: bool = False,
        past: DataState | None = None,
        wants_classes: bool = False,
    ) -> None:
        reading = ReadOptions.of(config, wants_classes)
        self._config, self._past, self._sets = config, past, _find_sets(config, reading)
        sources = [each["train"] for each in self._sets], _val_sources(config, self._sets, reading)
        if config.val and len(self._sets) == 1:
            train, *others = exif.decided_together([*sources[0], *sources[1]])
            sources = [train], others
        kept = past.classes if past else ()
        trains, vals = ([as_learnt(x.read(), config, kept) for x in each] for each in sources)
        check_names(config, [*trains, *vals])
        self._trains, self._vals = ([renamed(x, config) for x in each] for each in (trains, vals))
        self.train = join(self._trains)  # with the images that will be held out
        if sorted(self.train.classes) == sorted(kept):
            # A new export may number them differently.
            self.train = with_classes(self.train, kept)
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
        self._problems = problems + ([] if past else self._left_out([*trains, *vals], reading))
        self._arguments = [str(config.path), *(["--val", config.val] if config.val else [])]
        self._arguments += reading_settings(config)
        if config.more:
            self._arguments = ["EACH_DATASET"]

    def stop_at_errors(self) -> None:
        """Raises what would stop any model that learns from boxes."""
        _stop_at_errors([*self._trains, *self._vals], self._problems, self._arguments, "boxes")

    def for_targets(self, targets: Targets, keypoints: Sequence[str] | None = None) -> Dataset:
        """Stops at any error, says what was mended, and drops what no rank needs.

        `keypoints` are the model's, if it has its own already.
        """
        _stop_at_errors([*self._trains, *self._vals], self._problems, self._arguments, targets)
        for split in (*self._trains, *self._vals):
            warn_briefly(split.problems, split.source)
        train = _for_targets(self.train, targets, keypoints)
        vals = [_for_targets(self._val, targets, train.skeleton.names)] if self._val else []
        warn_briefly(self._problems, train.source if self._config.more else self._arguments[0])
        holdouts = [self._holdout(number) for number in range(len(self._sets))]
        if (held := np.concatenate([each.chosen for each in holdouts])).all():
            raise InputError(f"{train.source} has only the images that the run holds out.")
        if held.any():
            train, vals = train.where(~held), [*vals, train.where(held)]
        val = with_classes(join(vals), train.classes) if vals else None
        return Dataset(as_tiles(train, self._config), val, tuple(each.names for each in holdouts))

    def _left_out(self, splits: list[Split], reading: ReadOptions) -> list[Problem]:
        config = self._config
        # What belongs to another split is not left out.
        others = ("val", "test") if config.val else ("test",)
        for source in (each[name] for each in self._sets for name in others if name in each):
            with suppress(InputError):
                splits.append(source.read())
        paths = [x for x in (str(config.path), *(config.more or ())) if x != SHAPES]
        return left_out(paths, splits, [each["train"].format for each in self._sets], reading)

    def _holdout(self, number: int) -> Holdout:
        split, sources, past = self._trains[number], self._sets[number], self._past
        if "val" in sources or self._config.val:
            return Holdout(np.zeros(len(split.examples), bool), ())
        if past and past.holdout == self._config.holdout and number < len(past.held_out):
            found = holdout.recall(split, past.held_out[number])
        else:
            found = holdout.draw(split, self._config.holdout)
        holdout.announce(split, found, sources.get("test"))
        return found


def load_dataset(
    config: DataConfig,
    targets: Targets,
    resuming: bool = False,
    past: DataState | None = None,
    keypoints: Sequence[str] | None = None,
) -> Dataset:
    data = CheckedData(config, resuming, past, targets == "classes")
    return data.for_targets(targets, past.keypoints if past else keypoints)


def load_for_scoring(
    config: DataConfig, data: str | None, past: DataState, targets: Targets
) -> Split:
    """The split at `data`, or else the one that a run with this config is scored on."""
    config = replace(config, keypoints=config.keypoints or targets == "keypoints")
    reading = ReadOptions.of(config, targets == "classes")
    config = replace(config, val=data, more_val=None) if data else config
    if not (config.val or config.path):
        raise InputError("this model names no data of its own. Name some to score on, with --data.")
    # With validation data of its own, a run is scored without its training data.
    sets = [] if config.val else _find_sets(config, reading)
    if all("val" in sources for sources in sets):
        parts = (as_learnt(x.read(), config) for x in _val_sources(config, sets, reading))
        split = join([renamed(part, config) for part in parts])
        problems = find_problems({"val": split}, thorough=False)
    elif held_out := load_dataset(config, targets, past=past).val:
        split, problems = held_out, []
    else:
        raise InputError(
            f"{config.path} has no validation split, and no image that the run held out. Name "
            "one with --data."
        )
    problems += unknown_classes(split, past.classes)
    path = config.val or str(config.path)
    _stop_at_errors([split], problems, [path, *reading_settings(config)], targets)
    warn_briefly(split.problems, split.source)
    warn_briefly(problems, path)
    return with_classes(_for_targets(split, targets, past.keypoints), past.classes)


def _find_sets(config: DataConfig, reading: ReadOptions) -> list[Sources]:
    assert config.path is not None
    paths, sets = [config.path, *(config.more or ())], []
    for path in paths:
        if paths.count(path) > 1:
            raise InputError(f"{path} is given twice as training data. Give it once.")
        sets.append(find_splits(path, reading))
        if "train" not in sets[-1]:
            raise InputError(f"{path} has {' and '.join(sets[-1])} data, but no train split.")
    require_format(reading, sets, config.path)
    return sets


def _val_sources(config: DataConfig, sets: Sequence[Sources], reading: ReadOptions) -> list[Source]:
    if config.val:
        return [scored_source(x, reading) for x in (config.val, *(config.more_val or ()))]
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
    uses = targets == "masks", targets == "keypoints"
    stop_at_errors([*in_reading, *problems], shlex.join(arguments), *uses)
    for split in splits:
        _check_kind(split, targets)


def _for_targets(split: Split, targets: Targets, keypoints: Sequence[str] | None) -> Split:
    split = for_model(split, keypoints) if targets == "keypoints" else with_keypoints(split, ())
    if targets == "masks":
        check_masks(split)
    examples = split.examples if targets == "masks" else split.examples.without_outlines()
    return replace(split, examples=examples, problems=(), made_from=())
