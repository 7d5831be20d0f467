"""Scores a run by its path."""

from pathlib import Path

from hvd_detect.config.loading import Settings
from hvd_detect.distributed.world import World
from hvd_detect.evaluation.scoring import score_opened
from hvd_detect.inference.opened_model import CheckpointModel
from hvd_detect.runs.folder import Record
from hvd_detect.runs.stored_model import StoredModel


def score_run(
    run: Path | StoredModel, data: str | None, best: bool, overrides: Settings, world: World
) -> Record | None:
    """Returns a `val` record on rank 0, and None on the other ranks."""
    model = world.from_chief(lambda: CheckpointModel(StoredModel.of(run, best)))
    return score_opened(model, data, overrides, world)
