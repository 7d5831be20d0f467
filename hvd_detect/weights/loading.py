"""The one loader of first weights: it chooses the importer, checks the fit and reports."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.errors import InputError
from hvd_detect.models.backbones.hgnet_sizes import HGNETS
from hvd_detect.models.model import Model, require_layers
from hvd_detect.nn.quantisation import QUANTISATION_STATE
from hvd_detect.nn.scope import assign
from hvd_detect.runs import checkpoints
from hvd_detect.runs.stored_model import StoredModel
from hvd_detect.runs.weights import find_misfit
from hvd_detect.system import console
from hvd_detect.weights.classes import carry_over, respelled
from hvd_detect.weights.keras import import_keras
from hvd_detect.weights.pretrained.catalogue import PREFIX
from hvd_detect.weights.pretrained.opening import is_copy, open_published
from hvd_detect.weights.pretrained.published import PretrainedSource
from hvd_detect.weights.pytorch import fitted_backbone, import_dinov2, import_resnet
from hvd_detect.weights.tensorflow.importing import import_zoo
from hvd_detect.weights.weights import Weights


def load_first_weights(
    model: Model,
    classes: Sequence[str],
    class_ids: Sequence[int],
    published: PretrainedSource | None = None,
) -> None:
    """Loads `model.init_from`, which may be `published`, or else the backbone's `model.weights`."""
    config = model.config
    if published:
        _fine_tune(model, _import_published(published), classes)
    elif config.init_from and checkpoints.holds_checkpoint(Path(config.init_from)):
        _fine_tune(model, _import_run(Path(config.init_from)), classes)
    elif config.init_from:
        _fine_tune(model, import_zoo(model, config.init_from, class_ids), classes)
    elif config.weights != "none":
        assign(model.variables, _import_backbone(model).arrays)
    if config.has_resnet and config.resnet.norm_epsilon == 0:
        _refuse_dead_channels(model)


def _refuse_dead_channels(model: Model) -> None:
    """Without an epsilon, a norm divides by a dead channel's variance, which rounds to zero."""
    for name, variable in model.variables.items():
        is_variance = name.startswith("backbone/") and name.endswith("/variance")
        if is_variance and variable.numpy().min() < np.finfo(np.float32).tiny:
            raise InputError(
                f"in {model.config.init_from or model.config.weights}, a channel of "
                f"{name.removesuffix('/variance')} has no variance, so its norm would divide by "
                "zero. Set model.resnet.norm_epsilon=1e-5."
            )


def _import_run(run: Path) -> Weights:
    """A run's last checkpoint, with its averaged weights where it has some."""
    trained = StoredModel.of(run)
    config = Path(trained.name).parent.parent / "config.yaml"
    advice = f"Use its settings: --config {shlex.quote(str(config))}"
    return Weights(trained.name, dict(trained.read_weights()), trained.state.classes, advice)


def _import_published(source: PretrainedSource) -> Weights:
    advice = "Leave out --config, so that it brings its own settings. To take only its backbone, "
    advice += f"set {shlex.quote(f'model.weights={source.name}')} in place of model.init_from."
    classes = tuple(source.classes.values())
    return Weights(source.name, source.read_weights(), classes, advice, is_general=True)


def _import_backbone(model: Model) -> Weights:
    config, with_norm = model.config, model.config.norm != "group"
    if config.weights.startswith(PREFIX) or config.backbone in HGNETS or is_copy(config.weights):
        source = open_published(config.weights)
        _require_its_settings(config, source)
        return fitted_backbone(source.name, source.read_weights(), model.variables, with_norm)
    if config.has_resnet:
        return import_resnet(config.weights, model.variables, with_norm)
    if config.has_dinov2:
        return import_dinov2(config.weights, model.variables)
    return import_keras(config, model.spec.backbone_use(config), model.variables)


def _require_its_settings(config: ModelConfig, source: PretrainedSource) -> None:
    """A detector's backbone needs the pixels and the frozen norms that it was trained with."""
    theirs, needed = source.config.model, []
    has_other_epsilon = config.resnet.norm_epsilon != theirs.resnet.norm_epsilon
    if config.has_resnet and config.norm == "frozen" and has_other_epsilon:
        needed.append(f"model.resnet.norm_epsilon={theirs.resnet.norm_epsilon:g}")
    for key in ("pixel_mean", "pixel_deviation"):
        values = getattr(theirs, key)
        if values and values != getattr(config, key):
            needed.append(shlex.quote(f"model.{key}=[{','.join(map(str, values))}]"))
    if needed:
        raise InputError(f"{source.name} needs {' '.join(needed)}. Add that.")


def _fine_tune(model: Model, imported: Weights, classes: Sequence[str]) -> None:
    variables, arrays = _unquantised(model.variables), _unquantised(imported.arrays)
    left_out = model.config.init_except or ()
    require_layers("model.init_except", left_out, variables | arrays)
    if imported.classes not in (None, tuple(classes)):
        carried = _carry_classes_over(model, imported, classes, left_out)
        arrays |= carried
        left_out += tuple(x for x in model.class_layers if not _has_prefix(carried, x))
    for prefix in model.optional_layers:
        if not (_has_prefix(variables, prefix) and _has_prefix(arrays, prefix)):
            left_out += (prefix,)
    misfits = [k for k, x in variables.items() if k in arrays and arrays[k].shape != x.shape]
    left_out += tuple(x for x in model.renewable_layers if _has_prefix(misfits, x))
    arrays = {name: value for name, value in arrays.items() if not name.startswith(left_out)}
    wanted = {name: each for name, each in variables.items() if not name.startswith(left_out)}
    # Other libraries keep no normalisers, and the first step counts its own.
    wanted = {k: v for k, v in wanted.items() if k in arrays or k not in model.store.normalisers}
    if imported.classes and (misfit := find_misfit(wanted, arrays)):
        raise InputError(
            f"model.init_from: {imported.source} is another kind of model: {misfit}.\n"
            + imported.advice
        )
    assign(variables, arrays)
    names = [name for name in variables if name not in model.store.normalisers]
    loaded = _layers(name for name in names if name in arrays)
    fresh = [layer for layer in _layers(names) if layer not in loaded]
    if unused := imported.unused:
        console.say(f"no place for {console.counted(len(unused), 'layer')}, such as {unused[0]}")
    console.say(f"loaded from {imported.source}: {_summary(loaded, fresh)}")
    console.say(f"starting fresh: {_summary(fresh, loaded)}")


def _carry_classes_over(
    model: Model, imported: Weights, classes: Sequence[str], left_out: tuple[str, ...]
) -> dict[str, np.ndarray]:
    """The arrays of `class_layers`, in which each class that both models have keeps its weights."""
    old_classes, carried = respelled(imported.classes or (), classes), dict[str, np.ndarray]()
    known = [name for name in classes if name in old_classes]
    if not (known or imported.is_general):
        return {}
    for prefix in model.class_layers:
        layer = {
            name: carry_over(
                name, imported.arrays[name], x.numpy(), model.class_axis(name), old_classes, classes
            )
            for name, x in _unquantised(model.variables).items()
            if name.startswith(prefix) and name in imported.arrays and not name.startswith(left_out)
        }
        fitting = {name: array for name, array in layer.items() if array is not None}
        if len(fitting) == len(layer):
            carried |= fitting
    if carried:
        new = ", ".join(name for name in classes if name not in old_classes) or "none"
        console.say(f"classes that keep their weights: {len(known)} of {len(classes)}; new: {new}")
    return carried


def _has_prefix(names: Iterable[str], prefix: str) -> bool:
    return any(name.startswith(prefix) for name in names)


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
