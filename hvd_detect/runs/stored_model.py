"""A trained model before it is loaded: a checkpoint of ours, or another library's detector."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from hvd_detect.config.loading import Settings, make_config
from hvd_detect.distributed.world import World
from hvd_detect.errors import InputError
from hvd_detect.models.model import Model
from hvd_detect.nn.scope import assign, values_of
from hvd_detect.runs import checkpoints
from hvd_detect.runs.checkpoints import State, Tensors
from hvd_detect.runs.folder import chosen_checkpoint
from hvd_detect.runs.thresholds import stored_threshold
from hvd_detect.runs.weights import build_stored_model, read_scored_weights, restore

# What suited the GPUs that trained it is slow or missing elsewhere.
PORTABLE = {"train.precision": "float32", "train.xla": False}


@dataclass(frozen=True)
class StoredModel:
    name: str
    state: State
    read_weights: Callable[[], Tensors]
    checkpoint: Path | None = None

    @property
    def threshold(self) -> float | None:
        step = self.state.progress.step
        return stored_threshold(self.checkpoint, step) if self.checkpoint else None

    @staticmethod
    def of(run: "Path | StoredModel", best: bool = False) -> "StoredModel":
        if isinstance(run, StoredModel):
            if best:
                raise InputError(f"{run.name} has one set of weights. Leave out --best.")
            return run
        checkpoint = chosen_checkpoint(run, best)
        state = checkpoints.read_state(checkpoint)
        return StoredModel(str(checkpoint), state, partial(read_scored_weights, checkpoint), checkpoint)

    @staticmethod
    def read(run: "Path | StoredModel", best: bool, overrides: Settings) -> "StoredModel":
        """As predicting and exporting need it."""
        trained = StoredModel.of(run, best)
        if automatic := [key for key, value in overrides.items() if value == "auto"]:
            raise InputError(f"{automatic[0]}=auto is for training and scoring. Give it a value.")
        config = make_config(PORTABLE | overrides, trained.state.config)
        return replace(trained, state=replace(trained.state, config=config))

    def new_model(self) -> Model:
        return build_stored_model(self.state)

    def load_model(self) -> Model:
        self._restore(model := self.new_model())
        return model

    def restore_on_all_ranks(self, model: Model, world: World) -> None:
        world.from_chief(lambda: self._restore(model))
        assign(model.variables, world.from_chief(lambda: values_of(model.variables)))

    def _restore(self, model: Model) -> None:
        # Only training needs the normalisers, which other libraries do not keep.
        unset = dict.fromkeys(model.store.normalisers, np.zeros((), np.float32))
        restore(model.variables, {**unset, **self.read_weights()}, self.name)
