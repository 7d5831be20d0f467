"""Scores runs and exported files, one after the other, for `evaluate` and `api.evaluate`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from hvd_detect.config.loading import Settings
from hvd_detect.data.dataset import load_for_scoring
from hvd_detect.distributed.world import World
from hvd_detect.evaluation.extras import Extras
from hvd_detect.evaluation.scores import warn_of_limits
from hvd_detect.evaluation.stored_run import score_run, val_record
from hvd_detect.inference.splits import predict_each
from hvd_detect.runs.folder import Record, read_records
from hvd_detect.runs.stored_model import StoredModel
from hvd_detect.serving.exported import Exported


class Scoring(NamedTuple):
    runs: Sequence[Path]
    data: str | None
    best: bool
    overrides: Settings
    extras: Extras
    report: Path | None


def score_all(
    job: Scoring, model_at: Callable[[Path], Path | StoredModel], world: World
) -> Iterator[Record]:
    """Each model's scores, on every rank. The report is written after the last."""
    report = None
    if path := job.report:
        from hvd_detect.evaluation.report.page import Report  # matplotlib takes a second

        report = world.from_chief(lambda: Report(path))

    def find(run: Path) -> Exported | StoredModel:
        return Exported.at(run) or StoredModel.of(model_at(run), job.best)

    # A mistake in the last name must not wait for the first model's scores.
    models = world.from_chief(lambda: list(map(find, job.runs)), "fetching the weights")
    for run, model in zip(job.runs, models, strict=True):
        extras = job.extras
        if report:
            history = world.from_chief(partial(_history, model))
            extras = extras._replace(add_to_report=partial(report.add, str(run), history))
        if isinstance(model, Exported):
            model.refuse_adjustments(job.overrides, job.best)
            record = score_exported(model, job.data, extras, world, job.overrides)
        else:
            record = score_run(model, job.data, False, job.overrides, world, extras)
        yield world.broadcast(record or {})
    if report:
        world.from_chief(report.write, "writing the report")


def score_exported(
    exported: Exported,
    data: str | None,
    extras: Extras,
    world: World,
    overrides: Settings | None = None,
) -> dict[str, Any] | None:
    """Runs the file in its local runtime."""
    state = world.from_chief(lambda: exported.read_state(overrides or {}))
    config, predictor = state.config, exported.open(state)
    split = world.from_chief(
        lambda: load_for_scoring(config.data, data, state.past, state.targets),
        "reading the data",
    )
    if world.is_chief:
        warn_of_limits(config, split, config.model.detections.limit)
    return val_record(state, *predict_each(split, predictor, config.data, world), extras, world)


def _history(model: Exported | StoredModel) -> list[Record]:
    checkpoint = model.checkpoint if isinstance(model, StoredModel) else None
    return read_records(checkpoint.resolve().parent.parent) if checkpoint else []
