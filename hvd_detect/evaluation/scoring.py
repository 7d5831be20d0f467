"""Runs opened models over their data and scores them, for `evaluate` and `api.evaluate`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hvd_detect.config.loading import Settings
from hvd_detect.data.dataset import load_for_scoring, with_trained_copies
from hvd_detect.data.example import Split
from hvd_detect.data.file_keys import content_checksum
from hvd_detect.distributed.agreement import require_same_software
from hvd_detect.distributed.world import World
from hvd_detect.errors import InputError
from hvd_detect.evaluation.comparing import Comparer
from hvd_detect.evaluation.metrics.intervals import Rescorer
from hvd_detect.evaluation.optional_outputs import NO_OPTIONAL_OUTPUTS, OptionalOutputs, Scored
from hvd_detect.evaluation.scores import model_rescorer, score_model, skipped_images, warn_of_limits
from hvd_detect.inference.opened_model import CheckpointModel, OpenedModel, Opener
from hvd_detect.inference.prediction import USUAL_THRESHOLD
from hvd_detect.inference.predictor import ModelPredictor
from hvd_detect.runs.checkpoints import State, holds_checkpoint
from hvd_detect.runs.folder import Record, read_records
from hvd_detect.runs.thresholds import keep_threshold


class Scoring(NamedTuple):
    """What the user has asked `evaluate` to do."""

    runs: Sequence[Path]
    data: str | None  # in place of each model's own validation data
    best: bool
    overrides: Settings
    extras: OptionalOutputs
    report: Path | None
    split: str | None = None  # "train", "val" or "test"


def score_all(job: Scoring, open_model: Opener, world: World) -> Iterator[Record]:
    """Yields each model's scores, on every rank, and writes any report after the last.

    Each model after the first is compared with the first, if their data is the same. One that
    names no data, such as an export, is scored on the first one's.
    """
    report = None
    if job.report:
        from hvd_detect.evaluation.report.page import Report  # matplotlib takes a second

        report = world.from_chief(partial(Report, job.report))

    # All are opened first, so that a mistake in the last name shows at once.
    models = world.from_chief(partial(_open_all, job, open_model), "fetching the weights")
    comparer = Comparer()
    first = None
    for run, model in zip(job.runs, models, strict=True):
        extras = job.extras
        if report:
            history = world.from_chief(partial(_training_history, model))
            extras = extras._replace(add_to_report=partial(report.add, str(run), history))
        lender = first if _lacks_data(job, model.state) else None
        scorer = Scorer(model, job.data, job.overrides, world, job.split, lender)
        first = first or scorer.state
        record = scorer.score(extras)
        if len(models) > 1:
            world.from_chief(partial(_compare, comparer, str(run), record, scorer), "scoring")
        # The next model needs the device's memory.
        del scorer
        yield world.broadcast(record or {})
    if report:
        world.from_chief(report.write, "writing the report")


def _open_all(job: Scoring, open_model: Opener) -> list[OpenedModel]:
    """Opens the models, and makes sure that those without data can use the first one's."""
    first_run, *other_runs = job.runs
    first = open_model(first_run, job.best)
    models = [first]
    for run in other_runs:
        # An export has no best checkpoint, and must still be comparable with a run's.
        has_checkpoints = run.is_dir() and holds_checkpoint(run)
        model = open_model(run, job.best and has_checkpoints)
        if _lacks_data(job, model.state) and _learnt(model.state) != _learnt(first.state):
            raise InputError(
                f"{run} names no data of its own, and has other classes or outputs than "
                f"{first_run}. Name some to score on, with --data."
            )
        models.append(model)
    return models


def _lacks_data(job: Scoring, state: State) -> bool:
    return not (job.data or state.config.data.path or state.config.data.val)


def _learnt(state: State) -> tuple[object, ...]:
    """What two models must share to be scored on the same labels."""
    return state.classes, state.targets, state.config.model.keypoints.names


def score_opened(
    model: OpenedModel,
    data: str | None,
    overrides: Settings,
    world: World,
    extras: OptionalOutputs = NO_OPTIONAL_OUTPUTS,
) -> Record | None:
    """Scores one model. Rank 0 gets a `val` record, and the other ranks get None."""
    return Scorer(model, data, overrides, world).score(extras)


class Scorer:
    """Holds a loaded model and the data to score it on. Every rank must make each call."""

    def __init__(
        self,
        model: OpenedModel,
        data: str | None,
        overrides: Settings,
        world: World,
        split: str | None = None,
        lender: State | None = None,
    ) -> None:
        """`lender` is another model, on whose data this one is scored."""
        require_same_software(world)
        world.check_devices()
        self._world = world
        self._model = model.for_scoring(overrides, world)
        self.state = self._model.state
        self._predictor = self._model.load_predictor(world)
        read_split = partial(self._read_split, data, split, lender)
        self._split = world.from_chief(read_split, "reading the data")
        # A run with folds is validated on its fold, and not on its data's `val` split.
        own_splits = (None,) if self.state.config.data.folds else (None, "val")
        is_own_validation = not (data or lender) and split in own_splits
        self._is_validation = is_own_validation or split == "val"
        self._is_as_trained = is_own_validation and not overrides
        self._scored: Scored | None = None

    def switch_to(self, later: CheckpointModel) -> None:
        """Loads another checkpoint of the same run, so that nothing is compiled again."""
        assert isinstance(self._predictor, ModelPredictor)
        later.stored.restore_on_all_ranks(self._predictor.model, self._world)
        self._model = later
        self.state = replace(later.state, config=self.state.config)

    def score(self, extras: OptionalOutputs, is_validation: bool = False) -> Record | None:
        """Returns a `val` record on rank 0, and None on the other ranks.

        With `is_validation`, the caller vouches that the data may choose a missing threshold.
        """
        state = self.state
        split, predictions = self._predictor.predict_split(self._split, self._world)

        def make_record() -> Record:
            threshold = extras.threshold
            if threshold is None:
                threshold = self._fixed_threshold(is_validation or self._is_validation)
            record = {
                "kind": "val",
                "step": state.progress.step,
                "images": state.progress.position,
                "data": split.source,
                "val_checksum": content_checksum(split),
                **skipped_images(self._split, split),
                **score_model(state, split, predictions, threshold=threshold),
            }
            if threshold is None and "threshold" in record:
                self._keep_threshold(record["threshold"])
            self._scored = Scored(split, predictions, record, state.config)
            return extras.produce(self._scored)

        record = self._world.from_chief(make_record, "scoring")
        return record if self._world.is_chief else None

    def rescorer(self) -> tuple[Split, Rescorer]:
        """Returns the images that were scored last, and their `Rescorer`. Only rank 0 calls it."""
        assert self._scored
        split = self._scored.split
        return split, model_rescorer(self.state, split, self._scored.predictions)

    def _fixed_threshold(self, is_validation: bool) -> float | None:
        """Returns the threshold that `predict` would use, or None if this data is to choose it."""
        stored = self._model.threshold
        if stored is None:
            return None if is_validation else USUAL_THRESHOLD
        return None if self._is_as_trained else stored

    def _keep_threshold(self, threshold: float) -> None:
        if self._model.checkpoint and threshold != self._model.threshold:
            keep_threshold(self._model.checkpoint, threshold)

    def _read_split(self, data: str | None, name: str | None, lender: State | None) -> Split:
        state = self.state
        owner = lender or state
        split = load_for_scoring(owner.config.data, data, owner.data_state, state.targets, name)
        if lender:
            split = with_trained_copies(split, state.trained_on)
        warn_of_limits(state.config, split, self._predictor.most_detections)
        return split


def _compare(comparer: Comparer, name: str, record: Record | None, scorer: Scorer) -> None:
    """Adds the comparison to the record itself, which a report holds too."""
    assert record
    if comparison := comparer.compare(name, record, *scorer.rescorer()):
        record["comparison"] = comparison


def _training_history(model: OpenedModel) -> list[Record]:
    """Returns what the model's run has logged, if it is a checkpoint within a run."""
    if not model.checkpoint:
        return []
    run = model.checkpoint.resolve().parent.parent
    return read_records(run)
