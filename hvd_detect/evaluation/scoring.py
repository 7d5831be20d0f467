"""Runs opened models over their data and scores them, for `evaluate` and `api.evaluate`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hvd_detect.config.loading import Settings
from hvd_detect.data.dataset import load_for_scoring
from hvd_detect.data.example import Split
from hvd_detect.data.file_keys import content_checksum
from hvd_detect.distributed.agreement import require_same_software
from hvd_detect.distributed.world import World
from hvd_detect.evaluation.optional_outputs import NO_OPTIONAL_OUTPUTS, OptionalOutputs, Scored
from hvd_detect.evaluation.scores import score_model, warn_of_limits
from hvd_detect.inference.opened_model import CheckpointModel, OpenedModel, Opener
from hvd_detect.inference.predictor import ModelPredictor
from hvd_detect.runs.folder import Record, read_records
from hvd_detect.runs.thresholds import keep_threshold
from hvd_detect.system import console


class Scoring(NamedTuple):
    """What the user has asked `evaluate` to do."""

    runs: Sequence[Path]
    data: str | None  # in place of each model's own validation data
    best: bool
    overrides: Settings
    extras: OptionalOutputs
    report: Path | None


def score_all(job: Scoring, open_model: Opener, world: World) -> Iterator[Record]:
    """Yields each model's scores, on every rank, and writes any report after the last."""
    report = None
    if job.report:
        from hvd_detect.evaluation.report.page import Report  # matplotlib takes a second

        report = world.from_chief(partial(Report, job.report))

    # All are opened first, so that a mistake in the last name shows at once.
    models = world.from_chief(
        lambda: [open_model(run, job.best) for run in job.runs], "fetching the weights"
    )
    for run, model in zip(job.runs, models, strict=True):
        extras = job.extras
        if report:
            history = world.from_chief(partial(_training_history, model))
            extras = extras._replace(add_to_report=partial(report.add, str(run), history))
        record = score_opened(model, job.data, job.overrides, world, extras)
        yield world.broadcast(record or {})
    if report:
        world.from_chief(report.write, "writing the report")


def score_opened(
    model: OpenedModel,
    data: str | None,
    overrides: Settings,
    world: World,
    extras: OptionalOutputs = NO_OPTIONAL_OUTPUTS,
) -> Record | None:
    """Scores one model. Rank 0 gets a `val` record, and the other ranks get None."""
    record = Scorer(model, data, overrides, world).score(extras)
    if record and "threshold" in record:
        _store_threshold(model, record["threshold"], is_as_trained=not (data or overrides))
    return record


class Scorer:
    """Holds a loaded model and the data to score it on. Every rank must make each call."""

    def __init__(
        self, model: OpenedModel, data: str | None, overrides: Settings, world: World
    ) -> None:
        require_same_software(world)
        world.check_devices()
        model = model.for_scoring(overrides, world)
        self._world = world
        self._state = model.state
        self._predictor = model.load_predictor(world)
        self._split = world.from_chief(partial(self._read_split, data), "reading the data")

    def switch_to(self, later: CheckpointModel) -> None:
        """Loads another checkpoint of the same run, so that nothing is compiled again."""
        assert isinstance(self._predictor, ModelPredictor)
        later.stored.restore_on_all_ranks(self._predictor.model, self._world)
        self._state = replace(later.state, config=self._state.config)

    def score(self, extras: OptionalOutputs) -> Record | None:
        """Returns a `val` record on rank 0, and None on the other ranks."""
        state = self._state
        split, predictions = self._predictor.predict_split(self._split, self._world)

        def make_record() -> Record:
            record = {
                "kind": "val",
                "step": state.progress.step,
                "images": state.progress.position,
                "data": split.source,
                "val_checksum": content_checksum(split),
                **score_model(state, split, predictions),
            }
            return extras.produce(Scored(split, predictions, record, state.config))

        record = self._world.from_chief(make_record, "scoring")
        return record if self._world.is_chief else None

    def _read_split(self, data: str | None) -> Split:
        state = self._state
        split = load_for_scoring(state.config.data, data, state.data_state, state.targets)
        warn_of_limits(state.config, split, self._predictor.most_detections)
        return split


def _training_history(model: OpenedModel) -> list[Record]:
    """Returns what the model's run has logged, if it is a checkpoint within a run."""
    if not model.checkpoint:
        return []
    run = model.checkpoint.resolve().parent.parent
    return read_records(run)


def _store_threshold(model: OpenedModel, best: float, is_as_trained: bool) -> None:
    """Keeps the best threshold with a checkpoint.

    One that was found on other data, or with other settings, does not replace a stored one.
    """
    if not model.checkpoint:
        return
    stored = model.threshold
    if stored == best:
        return
    if stored is not None and not is_as_trained:
        console.warn(
            f"the run keeps its threshold of {stored:g}. To predict with the one found here, add "
            f"--threshold {best:g}."
        )
        return
    try:
        keep_threshold(model.checkpoint, best)
    except OSError as error:
        console.warn(f"the threshold cannot be kept in {model.checkpoint}: {error.strerror}.")
