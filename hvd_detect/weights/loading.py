"""The one loader of first weights: it chooses the importer, checks the fit and reports."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hvd_detect import console
from hvd_detect.errors import InputError
from hvd_detect.models.model import Model, require_layers
from hvd_detect.nn.quantisation import QUANTISATION_STATE
from hvd_detect.nn.scope import assign
from hvd_detect.stored import checkpoints
from hvd_detect.stored.weights import find_misfit, scored_weights
from hvd_detect.weights.imported import Imported
from hvd_detect.weights.keras import import_keras
from hvd_detect.weights.torch import import_resnet
from hvd_detect.weights.zoo.importing import import_zoo


def load_first_weights(model: Model, classes: Sequence[str], class_ids: Sequence[int]) -> None:
    """Loads `model.init_from`, or else the backbone's `model.weights`."""
    config = model.config
    if config.init_from:
        if checkpoints.holds_checkpoint(Path(config.init_from)):
            imported = import_run(Path(config.init_from))
        else:
            imported = import_zoo(model, config.init_from, class_ids)
        _fine_tune(model, imported, classes)
    elif config.weights != "none":
        if config.has_resnet:
            imported = import_resnet(config.weights, model.variables, config.norm != "group")
        else:
            imported = import_keras(config, model.spec.backbone_use(config), model.variables)
        assign(model.variables, imported.arrays)


def import_run(run: Path) -> Imported:
    """A run's last checkpoint, with its averaged weights where it has some."""
    checkpoint = checkpoints.find_checkpoint(run)
    state = checkpoints.read_state(checkpoint)
    arrays = scored_weights(checkpoints.read_tensors(checkpoint, "weights"))
    return Imported(str(checkpoint), arrays, state.config.model, state.classes)


def _fine_tune(model: Model, imported: Imported, classes: Sequence[str]) -> None:
    variables, arrays = _unquantised(model.variables), _unquantised(imported.arrays)
    left_out = model.config.init_except or ()
    require_layers("model.init_except", left_out, variables | arrays)
    if imported.classes not in (None, tuple(classes)):
        left_out += model.class_layers
    for prefix in model.optional_layers:
        if not all(any(name.startswith(prefix) for name in side) for side in (variables, arrays)):
            left_out += (prefix,)
    arrays = {name: value for name, value in arrays.items() if not name.startswith(left_out)}
    wanted = {name: each for name, each in variables.items() if not name.startswith(left_out)}
    if imported.config and (misfit := find_misfit(wanted, arrays)):
        raise InputError(
            f"model.init_from: {imported.source} is another kind of model: {misfit}.\n"
            f"Use its settings: --config {Path(imported.source).parent.parent / 'config.yaml'}"
        )
    assign(variables, arrays)
    names = [name for name in variables if name not in model.store.normalisers]
    loaded = _layers(name for name in names if name in arrays)
    fresh = [layer for layer in _layers(names) if layer not in loaded]
    console.say(f"loaded from {imported.source}: {_summary(loaded, fresh)}")
    console.say(f"starting fresh: {_summary(fresh, loaded)}")


def _unquantised(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors without their ranges, so that float and quantised runs can start each other."""
    return {name: each for name, each in tensors.items() if not name.endswith(QUANTISATION_STATE)}


def _layers(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name.rpartition("/")[0] for name in names))


def _summary(layers: Iterable[str], others: Sequence[str]) -> str:
    """The shortest names that cover these layers and no others."""

    def shortest(layer: str) -> str:
        parts = layer.split("/")
        starts = ("/".join(parts[:count]) for count in range(1, len(parts)))
        return next((x for x in starts if not any(y.startswith(f"{x}/") for y in others)), layer)

    return ", ".join(dict.fromkeys(map(shortest, layers))) or "nothing"
