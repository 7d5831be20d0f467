"""Rebuilds a checkpoint's model, and puts its tensors back into variables."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from hvd_detect.errors import InputError
from hvd_detect.models.model import Model, build_model
from hvd_detect.models.registry import spec_of
from hvd_detect.nn.scope import Variables, assign
from hvd_detect.runs import checkpoints
from hvd_detect.runs.checkpoints import State

# The names of the averaged (EMA) weights start with this prefix.
AVERAGE = "average/"


def build_stored_model(state: State) -> Model:
    """Builds the model that a checkpoint describes, still with random weights."""
    config = state.config
    spec_of(config.model).validate(config)
    return build_model(config.model, len(state.classes), config.train.precision)


def split_weights(
    stored: Mapping[str, np.ndarray],
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Parts a checkpoint's weights into the trained ones and their averages."""
    averages = {name: value for name, value in stored.items() if name.startswith(AVERAGE)}
    trained = {name: value for name, value in stored.items() if name not in averages}
    return trained, averages


def read_scored_weights(checkpoint: Path) -> dict[str, np.ndarray]:
    """Reads the weights to predict with: the averages where there are any, or else the trained."""
    trained, averages = split_weights(checkpoints.read_tensors(checkpoint, "weights"))
    return trained | {name.removeprefix(AVERAGE): value for name, value in averages.items()}


def restore(variables: Variables, stored: Mapping[str, np.ndarray], source: Path | str) -> None:
    """Assigns the stored tensors to the variables. If they do not fit, the error names `source`."""
    if misfit := find_misfit(variables, stored):
        raise InputError(f"{source} does not fit the model: {misfit}.")
    assign(variables, stored)


def find_misfit(variables: Variables, stored: Mapping[str, np.ndarray]) -> str | None:
    """Describes the first difference in names or shapes, in words in which "it" is the source."""
    for name, variable in variables.items():
        if name not in stored:
            return f"it has no {name}"
        if stored[name].shape != tuple(variable.shape):
            return f"its {name} has shape {stored[name].shape}, not {variable.shape}"
    for name in stored:
        if name not in variables:
            return f"it has {name}, which this one lacks"
    return None
