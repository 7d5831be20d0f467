"""Carries the weights of a model's class layers over to another list of classes, by name."""

import re
from collections.abc import Sequence

import numpy as np

from hvd_detect.models.model import ClassAxis, Model
from hvd_detect.nn.scope import Variables
from hvd_detect.system import console
from hvd_detect.weights.weights import Arrays, Weights

# How far a new class's logit starts below the mean of the known classes' logits.
_HANDICAP = 2.0


def carry_classes_over(
    model: Model, variables: Variables, weights: Weights, classes: Sequence[str]
) -> Arrays:
    """Returns values for the class layers, in which each shared class keeps its weights.

    variables: those of the model that may take values from `weights`.
    classes: the model's own. A layer that does not fit as a whole is left out.
    """
    old_classes = _respelled(weights.classes or (), classes)
    known = [name for name in classes if name in old_classes]
    if not (known or weights.is_general):
        return {}

    def carried_layer(prefix: str) -> Arrays:
        arrays = {}
        for name, variable in variables.items():
            if not (name.startswith(prefix) and name in weights.arrays):
                continue
            value = _carry_tensor_over(
                stored=weights.arrays[name],
                fresh=variable.numpy(),
                axis=model.class_axis(name),
                is_bias=name.endswith("/bias"),
                old_classes=old_classes,
                new_classes=classes,
            )
            if value is None:
                return {}
            arrays[name] = value
        return arrays

    carried: Arrays = {}
    for prefix in model.class_layers:
        carried |= carried_layer(prefix)
    if carried:
        new = ", ".join(name for name in classes if name not in old_classes) or "none"
        console.say(f"classes that keep their weights: {len(known)} of {len(classes)}; new: {new}")
    return carried


def _respelled(old_classes: Sequence[str], new_classes: Sequence[str]) -> list[str]:
    """Returns the old names, spelt as the new ones are where only capitals or separators differ."""

    def plain(name: str) -> str:
        return re.sub(r"[\s_-]", "", name.casefold())

    new_spelling = {plain(name): name for name in new_classes if name not in old_classes}
    return [
        name if name in new_classes else new_spelling.get(plain(name), name) for name in old_classes
    ]


def _carry_tensor_over(
    *,
    stored: np.ndarray,
    fresh: np.ndarray,
    axis: ClassAxis,
    is_bias: bool,
    old_classes: Sequence[str],
    new_classes: Sequence[str],
) -> np.ndarray | None:
    """Returns `fresh` with the stored values of the known classes, or None if it does not fit.

    stored: [..., anchors * old columns * axis.values]
    fresh: [..., anchors * new columns * axis.values]
    There is a column for each class, and a last one for the background if `axis` says so.
    """
    old_columns = len(old_classes)
    new_columns = len(new_classes)
    if axis.background:
        old_columns += 1
        new_columns += 1
    outputs = stored.shape[-1] if stored.ndim else 0
    anchors, remainder = divmod(outputs, old_columns * axis.values)
    new_shape = (*stored.shape[:-1], anchors * new_columns * axis.values)
    if remainder or fresh.shape != new_shape or (anchors > 1 and not axis.per_anchor):
        return None

    old = stored.reshape(-1, old_columns, axis.values)
    new = fresh.reshape(-1, new_columns, axis.values).copy()
    if axis.softmax:
        # A new class must not take probability from the known ones before it has learnt anything.
        handicap = _HANDICAP if is_bias else 0
        new += old.mean(axis=1, keepdims=True) - handicap
    old_label_of = {name: label for label, name in enumerate(old_classes)}
    for label, name in enumerate(new_classes):
        if name in old_label_of:
            new[:, label] = old[:, old_label_of[name]]
    if axis.background:
        new[:, -1] = old[:, -1]
    return new.reshape(new_shape)
