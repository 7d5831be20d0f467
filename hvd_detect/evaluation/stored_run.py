"""Scores the checkpoints of a run."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvd_detect.config.loading import Settings, make_config
from hvd_detect.data.dataset import load_for_scoring
from hvd_detect.data.example import Split
from hvd_detect.data.file_keys import content_checksum
from hvd_detect.distributed.agreement import require_same_software
from hvd_detect.distributed.devices import keep_float32_exact
from hvd_detect.distributed.placement import automatic_settings
from hvd_detect.distributed.world import World
from hvd_detect.evaluation.extras import NO_EXTRAS, Extras, Scored
from hvd_detect.evaluation.predictions import Prediction
from hvd_detect.evaluation.scores import score_model, warn_of_limits
from hvd_detect.inference.splits import Inference
from hvd_detect.runs.checkpoints import State
from hvd_detect.runs.stored_model import StoredModel
from hvd_detect.runs.thresholds import keep_threshold
from hvd_detect.runs.weights import build_stored_model
from hvd_detect.system import console


def score_run(
    run: Path | StoredModel,
    data: str | None,
    best: bool,
    overrides: Settings,
    world: World,
    extras: Extras = NO_EXTRAS,
) -> dict[str, Any] | None:
    """A `val` record on rank 0, and None on the others."""
    trained = world.from_chief(lambda: StoredModel.of(run, best))
    record = Scorer(trained.state, data, overrides, world).score(trained, extras)
    if record and "threshold" in record:
        _store_threshold(trained, record["threshold"], is_as_trained=not (data or overrides))
    return record


class Scorer:
    """Compiles once, for any checkpoints of one run."""

    def __init__(self, state: State, data: str | None, overrides: Settings, world: World) -> None:
        require_same_software(world)
        world.check_devices()
        given = {key: value for key, value in overrides.items() if value != "auto"}
        model = make_config(given, state.config).model
        # What suited the GPUs that trained it is slow or missing on a CPU.
        automatic = automatic_settings(world.placements, model)
        trained_in = state.config.train.precision
        is_other = not world.placement.gpu and trained_in != automatic["train.precision"]
        if is_other or trained_in == "float32":
            automatic["train.precision"] = "float32"
        config = make_config(automatic | given, state.config)
        keep_float32_exact(config.train.precision)
        self._config, self._world = config, world
        self._model = build_stored_model(replace(state, config=config))

        def load() -> Split:
            split = load_for_scoring(config.data, data, state.past, state.targets)
            warn_of_limits(config, split, self._model.spec.most_detections(config.model))
            return split

        split = world.from_chief(load, "reading the data")
        self._inference = Inference(self._model, split, config, world)

    def score(self, trained: StoredModel, extras: Extras) -> dict[str, Any] | None:
        trained.restore_on_all_ranks(self._model, self._world)
        state = replace(trained.state, config=self._config)
        return val_record(state, *self._inference.predict(), extras, self._world)


def val_record(
    state: State, split: Split, predictions: Sequence[Prediction], extras: Extras, world: World
) -> dict[str, Any] | None:
    def score() -> dict[str, Any]:
        done = state.progress
        record = {"kind": "val", "step": done.step, "images": done.position, "data": split.source}
        record |= {
            "val_checksum": content_checksum(split),
            **score_model(state, split, predictions),
        }
        return extras.produce(Scored(split, predictions, record, state.config))

    record = world.from_chief(score, "scoring")
    return record if world.is_chief else None


def _store_threshold(trained: StoredModel, best: float, is_as_trained: bool) -> None:
    """Other data or settings give a checkpoint a threshold only if it has none."""
    if not trained.checkpoint or (stored := trained.threshold) == best:
        return
    if stored is not None and not is_as_trained:
        console.warn(
            f"the run keeps its threshold of {stored:g}. To predict with the one found here, add "
            f"--threshold {best:g}."
        )
        return
    try:
        keep_threshold(trained.checkpoint, best)
    except OSError as error:
        console.warn(f"the threshold cannot be kept in {trained.checkpoint}: {error.strerror}.")
