"""A checkpoint, as predicting and exporting need it."""

from dataclasses import dataclass, replace
from pathlib import Path

from hvd_detect.config.loading import Settings, make_config
from hvd_detect.errors import InputError
from hvd_detect.models.model import Model
from hvd_detect.stored import checkpoints
from hvd_detect.stored.checkpoints import State
from hvd_detect.stored.run_folder import chosen_checkpoint
from hvd_detect.stored.weights import build_stored_model, restore_for_use

# What suited the GPUs that trained it is slow or missing elsewhere.
_PORTABLE = {"train.precision": "float32", "train.xla": False}


@dataclass(frozen=True)
class Trained:
    checkpoint: Path
    state: State

    @staticmethod
    def read(run: Path, best: bool, overrides: Settings) -> "Trained":
        checkpoint = chosen_checkpoint(run, best)
        state = checkpoints.read_state(checkpoint)
        if automatic := [key for key, value in overrides.items() if value == "auto"]:
            raise InputError(f"{automatic[0]}=auto is for training and scoring. Give it a value.")
        config = make_config(_PORTABLE | overrides, state.config)
        return Trained(checkpoint, replace(state, config=config))

    def new_model(self) -> Model:
        return build_stored_model(self.state)

    def load_model(self) -> Model:
        restore_for_use(model := self.new_model(), self.checkpoint)
        return model
