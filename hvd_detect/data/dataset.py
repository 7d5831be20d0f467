"""The checked training and validation splits of a run, with one list of classes."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from hvd_detect.config.model_schema import Targets
from hvd_detect.config.schema import DataConfig
from hvd_detect.data.checks.faults import UNREADABLE, find_problems, unknown_classes
from hvd_detect.data.checks.fingerprints import fingerprinted
from hvd_detect.data.checks.left_out import left_out
from hvd_detect.data.checks.pictures import require_small_enough
from hvd_detect.data.checks.twins import twin_groups, with_twins
from hvd_detect.data.classes import as_learnt, renamed, with_classes
from hvd_detect.data.data_state import DataState, KnownDataset, was_trained_on
from hvd_detect.data.discovery.sources import Source
from hvd_detect.data.example import Split
from hvd_detect.data.file_keys import checksum, content_checksum
from hvd_detect.data.formats.layouts import SHAPES, find_splits, scored_source
from hvd_detect.data.formats.reading import ReadOptions, reading_settings
from hvd_detect.data.given_data import (
    GivenData,
    find_datasets,
    read_if_possible,
    training_paths,
    val_sources,
)
from hvd_detect.data.joining import join
from hvd_detect.data.keypoints import for_model, with_keypoints
from hvd_detect.data.labelled import as_labelled_by_itself, unlabelled_lines
from hvd_detect.data.loading.unreadable import most_allowed
from hvd_detect.data.problems import Problem, stop_at_errors, warn_briefly
from hvd_detect.data.splitting import Splitting
from hvd_detect.data.tiles import as_tiles
from hvd_detect.errors import InputError
from hvd_detect.system import console


@dataclass(frozen=True)
class Dataset:
    """The splits that a run trains on and is scored on. The other fields are as in `DataState`."""

    train: Split
    val: Split | None
    held_out: tuple[tuple[str, ...], ...] = ()
    datasets: tuple[KnownDataset, ...] = ()
    trained_on: str = ""

    @cached_property
    def order_checksum(self) -> int:
        """A checksum of the training images' ids, which the stream's positions stand for."""
        return checksum("\0".join(self.train.examples.ids))

    @cached_property
    def train_checksum(self) -> int:
        """A checksum of the training images' names and objects, whatever their order."""
        return content_checksum(self.train)


class CheckedData:
    """A config's datasets, read and checked as far as is possible before the model is known.

    `past` is what an existing run remembers of its data. `wants_classes` asks for a class for each
    image, as a classifier needs. The attribute `train` still has the images that will be held out.
    """

    def __init__(
        self,
        config: DataConfig,
        resuming: bool = False,
        past: DataState | None = None,
        wants_classes: bool = False,
    ) -> None:
        options = ReadOptions.of(config, wants_classes)
        self._config = config
        self._past = past
        self._given = GivenData(config, options, past)
        self.train = self._given.train
        self._parts = [*(each.train for each in self._given.sets), *self._given.vals]

        self._problems = self._find_problems(resuming)
        if not past:
            self._problems += self._find_left_out(options)

    def stop_at_errors(self) -> None:
        """Raises the errors that would stop any model that learns from boxes."""
        self._stop_at_errors("boxes")

    def for_targets(
        self,
        targets: Targets,
        keypoints: Sequence[str] | None = None,
        earlier: DataState | None = None,
    ) -> Dataset:
        """Makes the dataset for a model that learns these targets.

        This stops at any error, warns of what was mended, and drops what no rank needs.
        `keypoints` are the model's, if it has its own already. `earlier` is what a run that this
        one fine-tunes remembers.
        """
        config = self._config
        given = self._given
        self._stop_at_errors(targets)
        for split in self._parts:
            if not config.tile:
                require_small_enough(split)
            warn_briefly(split.problems, split.source)
        warn_briefly(self._problems, self.train.source if config.more else str(config.path))
        for line in unlabelled_lines(self.train, [each.train.source for each in given.sets]):
            console.say(line)

        splitting = Splitting(given, self._past, earlier)
        for note in (*splitting.scoring_notes, *splitting.notes):
            console.warn(note)
        train = replace(splitting.train, twin_groups=twin_groups(splitting.train))
        train = _for_targets(train, targets, keypoints)
        val = None
        if splitting.val:
            val = with_twins(with_classes(splitting.val, train.classes), splitting.train)
            val = _for_targets(val, targets, train.skeleton.names)
        return Dataset(
            train=as_tiles(train, config),
            val=val,
            held_out=splitting.held_out,
            datasets=tuple(each.known_as for each in given.sets),
            trained_on=splitting.trained_on,
        )

    def _find_problems(self, resuming: bool) -> list[Problem]:
        splits = {"train": self.train}
        if self._given.val:
            splits["val"] = self._given.val
        problems = find_problems(splits, thorough=False)

        unreadable = sum(problem.kind == UNREADABLE for problem in problems)
        allowed = most_allowed(len(self.train.examples), self._config.max_unreadable)
        if not resuming or unreadable > allowed:
            return problems
        # Images that a running job would put up with must not stop it when it is requeued.
        return [
            problem._replace(severity="warning") if problem.kind == UNREADABLE else problem
            for problem in problems
        ]

    def _find_left_out(self, options: ReadOptions) -> list[Problem]:
        """Warns of the files in the datasets' folders that belong to no split."""
        given = self._given
        # The files of a split that this run does not use are not left out.
        replaced_vals = read_if_possible(given.sources, "val") if self._config.val else []
        paths = [path for path in training_paths(self._config) if path != SHAPES]
        formats = [sources["train"].format for sources in given.sources]
        return left_out(paths, [*given.as_read, *replaced_vals], formats, options)

    def _stop_at_errors(self, targets: Targets) -> None:
        _stop_at_errors(self._parts, self._problems, _check_data_arguments(self._config), targets)


def load_dataset(
    config: DataConfig,
    targets: Targets,
    resuming: bool = False,
    past: DataState | None = None,
    keypoints: Sequence[str] | None = None,
    earlier: DataState | None = None,
) -> Dataset:
    """Reads and checks the data of a config, for a model that learns these targets."""
    data = CheckedData(config, resuming, past, wants_classes=targets == "classes")
    return data.for_targets(targets, past.keypoints if past else keypoints, earlier)


def load_for_scoring(
    config: DataConfig,
    data: str | None,
    past: DataState,
    targets: Targets,
    split: str | None = None,
) -> Split:
    """Loads the split at `data`, or else the one that a run with this config is scored on.

    `split` names another split of that data: "train", "val" or "test". Without `data`, "train" is
    what the run trains on. Twins are sought among those images, if they are still there.
    """
    if targets == "keypoints":
        config = replace(config, keypoints=True)
    if not (data or config.val or config.path):
        raise InputError(
            "this model names no data of its own. Name some to score on with --data, or name the "
            "model's run first."
        )
    options = ReadOptions.of(config, targets == "classes")
    path = data or config.val or str(config.path)
    is_runs_own = not data and (split in (None, "train") or (split == "val" and not config.folds))

    if is_runs_own and not _has_given_val(config, options, split):
        splitting: Splitting | None = _splitting_of_run(config, options, past)
    else:
        splitting = _splitting_if_at_hand(config, options, past, has_other_data=bool(data))

    if is_runs_own and splitting:
        scored = _scored_by_run(splitting, config, split)
        _check_for_scoring(scored, path, config, past, targets)
        scored = with_classes(scored, past.classes)
    else:
        sources = _scored_sources(config, data, options, split)
        parts = [renamed(as_learnt(source.read(), config), config) for source in sources]
        scored = join(parts)
        _check_for_scoring(scored, path, config, past, targets)
        scored = as_labelled_by_itself(with_classes(scored, past.classes), parts)

    scores_training_images = is_runs_own and split == "train"
    train = None if scores_training_images else _readable_train(splitting)
    scored = with_twins(scored, train)
    if not (train or scores_training_images):
        scored = with_trained_copies(scored, past.trained_on)
    return _for_targets(scored, targets, past.keypoints)


def with_trained_copies(scored: Split, trained_on: str) -> Split:
    """Also counts as twins the images that a model's checksums show it was trained on."""
    if not trained_on:
        return scored
    has_twin = was_trained_on(fingerprinted(scored), trained_on)
    if not has_twin.any():
        # Checksums miss near copies, so without a match the twins may still be unknown.
        return scored
    if scored.has_twin_in_training is not None:
        has_twin |= scored.has_twin_in_training
    return replace(scored, has_twin_in_training=has_twin)


def _splitting_if_at_hand(
    config: DataConfig, options: ReadOptions, past: DataState, has_other_data: bool
) -> Splitting | None:
    """Divides a run's data if it is still there. The run can be scored without it."""
    if not config.path:
        return None
    is_in_bucket = any("://" in each for each in training_paths(config))
    if has_other_data and is_in_bucket:
        return None
    with suppress(InputError):
        return _splitting_of_run(config, options, past)
    return None


def _readable_train(splitting: Splitting | None) -> Split | None:
    """The run's training split, unless all of its images are gone."""
    if splitting and splitting.train.known_fingerprints.is_readable.any():
        return splitting.train
    return None


def _check_for_scoring(
    scored: Split, path: str, config: DataConfig, past: DataState, targets: Targets
) -> None:
    """Raises for the split's errors, and prints its warnings."""
    problems = find_problems({"val": scored}, thorough=False)
    problems += unknown_classes(scored, past.classes)
    _stop_at_errors([scored], problems, [path, *reading_settings(config)], targets)
    if not config.tile:
        require_small_enough(scored)
    warn_briefly(scored.problems, scored.source)
    warn_briefly(problems, path)


def _has_given_val(config: DataConfig, options: ReadOptions, split: str | None) -> bool:
    """Whether what is scored can be read without the training data."""
    if split == "train" or config.folds:
        return False
    return bool(config.val or val_sources(config, find_datasets(config, options), options))


def _splitting_of_run(config: DataConfig, options: ReadOptions, past: DataState) -> Splitting:
    """Divides a run's data as training did, without repeating its warnings."""
    if not config.path:
        raise InputError("this model names no training data. Name some to score on, with --data.")
    given = GivenData(config, options, past)
    problems = [problem for each in given.sets for problem in each.train.problems]
    problems += given.val.problems if given.val else ()
    stop_at_errors(problems, shlex.join(_check_data_arguments(config)))
    return Splitting(given, past)


def _scored_by_run(splitting: Splitting, config: DataConfig, split: str | None) -> Split:
    if split == "train":
        return splitting.train
    for note in splitting.scoring_notes:
        console.warn(note)
    if not splitting.val:
        raise InputError(
            f"{config.path} has no validation split, and no image that the run held out. Name "
            "one with --data."
        )
    return splitting.val


def _scored_sources(
    config: DataConfig, data: str | None, options: ReadOptions, split: str | None
) -> list[Source]:
    """The sources of that split of `data`, or else of the config's data."""
    if data and not split:
        return [scored_source(data, options)]
    if config.val and not data and split != "test":
        return val_sources(config, [], options)
    paths = training_paths(config) if config.path and not data else [data or str(config.val)]
    datasets = [find_splits(path, options) for path in paths]
    name = split or "val"
    if sources := [each[name] for each in datasets if name in each]:
        return sources
    raise InputError(f"{paths[0]} has no {name} split. It has: {', '.join(datasets[0])}.")


def _check_data_arguments(config: DataConfig) -> list[str]:
    """The arguments with which `check_data` would list all problems of this config's data."""
    if config.more:
        return ["EACH_DATASET"]
    arguments = [str(config.path)]
    if config.val:
        arguments += ["--val", config.val]
    return [*arguments, *reading_settings(config)]


def check_masks(split: Split) -> None:
    """Raises if none of the split's objects has a mask, and warns if only some have one."""
    objects = split.examples.objects
    has_mask = objects.outline_keys.any(axis=1)
    # This holds the image's index for each object that lacks a mask.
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
    """Raises if a classifier is given boxes, or a detector a class for each image."""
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
    """Raises the first error, with advice to run `check_data` with these `arguments`."""
    from_readers = [problem for split in splits for problem in split.problems]
    stop_at_errors(
        [*from_readers, *problems],
        shlex.join(arguments),
        masks=targets == "masks",
        keypoints=targets == "keypoints",
    )
    for split in splits:
        _check_kind(split, targets)


def _for_targets(split: Split, targets: Targets, keypoints: Sequence[str] | None) -> Split:
    """Checks that the split has these targets, and drops whatever else it holds."""
    split = for_model(split, keypoints) if targets == "keypoints" else with_keypoints(split, ())
    examples = split.examples
    if targets == "masks":
        check_masks(split)
    else:
        examples = examples.without_outlines()
    return replace(split, examples=examples, problems=(), made_from=(), fingerprints=None)
