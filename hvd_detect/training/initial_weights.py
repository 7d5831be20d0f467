"""Where a run's first weights come from: its checkpoint, another run, or ImageNet."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from hvd_detect import console
from hvd_detect.errors import InputError
from hvd_detect.models.backbones.pretrained import pretrained_values
from hvd_detect.models.detector import Detector
from hvd_detect.models.parameters import assign
from hvd_detect.training import checkpoints
from hvd_detect.training.optimizers import Optimizer
from hvd_detect.training.plan import Plan


def load_initial_weights(plan: Plan, model: Detector, optimizer: Optimizer) -> None:
    config = plan.config.model
    if plan.start.step:
        checkpoint = checkpoints.checkpoint_path(plan.output, plan.start.step)
        restore(model.variables, checkpoint, "weights")
        restore(optimizer.variables, checkpoint, "optimizer")
    elif config.init_from:
        _fine_tune(model, Path(config.init_from), plan.dataset.train.classes)
    elif config.weights != "none":
        values = pretrained_values(config.weights, model.variables, config.norm == "frozen")
        assign(model.variables, values)


def restore(variables: Mapping[str, tf.Variable], checkpoint: Path, part: str) -> None:
    stored = checkpoints.read_tensors(checkpoint, part)
    if misfit := _misfit(variables, stored):
        raise InputError(f"{checkpoint} does not fit the model: {misfit}.")
    assign(variables, stored)


def _fine_tune(model: Detector, source: Path, classes: Sequence[str]) -> None:
    checkpoint = checkpoints.find_checkpoint(source)
    same_classes = checkpoints.read_state(checkpoint).classes == tuple(classes)
    stored = checkpoints.read_tensors(checkpoint, "weights")
    fresh: tuple[str, ...] = () if same_classes else model.class_layers
    if not any(name.startswith("mask_head/") for name in stored):
        fresh += ("mask_head/",)
    wanted = {name: each for name, each in model.variables.items() if not name.startswith(fresh)}
    usable = {
        name: value
        for name, value in stored.items()
        if name in wanted or not name.startswith((*fresh, "mask_head/"))
    }
    if misfit := _misfit(wanted, usable):
        raise InputError(
            f"model.init_from: {checkpoint} is another kind of model: {misfit}.\n"
            f"Use its settings: --config {checkpoint.parent.parent / 'config.yaml'}"
        )
    assign(wanted, usable)
    layers = sorted({name.rpartition("/")[0] for name in model.variables if name not in wanted})
    console.say(f"fine-tuning {checkpoint}; new layers: {', '.join(layers) or 'none'}")


def _misfit(variables: Mapping[str, tf.Variable], stored: Mapping[str, np.ndarray]) -> str | None:
    for name, variable in variables.items():
        if name not in stored:
            return f"it has no {name}"
        if stored[name].shape != tuple(variable.shape):
            return f"its {name} has shape {stored[name].shape}, not {variable.shape}"
    return next(
        (f"it has {name}, which this one lacks" for name in stored if name not in variables), None
    )
