"""Imports a ResNet's ImageNet weights under timm's and torchvision's names, from a file or hub."""

import re
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from hvd_detect.errors import InputError
from hvd_detect.nn.quantisation import QUANTISATION_STATE
from hvd_detect.nn.scope import Variables
from hvd_detect.weights.imported import Imported

_HUB_FILE = "model.safetensors"
_NORM_NAMES = {"scale": "weight", "bias": "bias", "mean": "running_mean", "variance": "running_var"}
_WAYS_OUT = "Set model.weights to a .safetensors file, or to none to train from scratch."


def import_resnet(source: str, variables: Variables, with_norm: bool) -> Imported:
    """Values for the backbone's variables. A group norm has no use for batch norm's."""
    path = _locate(source)
    try:
        stored = load_file(path)
    except (SafetensorError, OSError, TypeError) as error:
        raise InputError(
            f"model.weights: {path} cannot be read as safetensors ({error}).\n{_WAYS_OUT}"
        ) from error
    ours = [
        x for x in variables if x.startswith("backbone/") and not x.endswith(QUANTISATION_STATE)
    ]
    names = {name: _torch_name(name) for name in ours}
    misfit = "Check that model.backbone and model.backbone_width are those of the weights."
    values = {}
    for name, torch_name in names.items():
        if not (with_norm or name.endswith("/kernel")):
            continue
        if torch_name not in stored:
            raise InputError(f"model.weights: {source} has no tensor {torch_name}. {misfit}")
        value = stored[torch_name].astype(np.float32)
        values[name] = value.transpose(2, 3, 1, 0) if value.ndim == 4 else value
        if values[name].shape != tuple(variables[name].shape):
            raise InputError(
                f"model.weights: {torch_name} in {source} gives shape {values[name].shape}, "
                f"not {variables[name].shape}. {misfit}"
            )
    # A ResNet-34 holds every tensor of a ResNet-18, and would load as nonsense.
    if spare := sorted({n for n in stored if re.match(r"layer.*conv", n)} - set(names.values())):
        raise InputError(f"model.weights: {source} is a deeper network ({spare[0]}). {misfit}")
    return Imported(source, values)


def _locate(source: str) -> Path:
    path = Path(source).expanduser()
    if path.exists():
        return path / _HUB_FILE if path.is_dir() else path
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) or path.suffix in (".safetensors", ".pth"):
        raise InputError(f"model.weights: {source} does not exist.\n{_WAYS_OUT}")
    from huggingface_hub import hf_hub_download, utils

    # Its bar and notices redraw one line, which a launcher's tags garble.
    utils.disable_progress_bars()
    utils.logging.set_verbosity_error()
    try:
        return Path(hf_hub_download(source, _HUB_FILE))
    except Exception as error:  # the hub's HTTP client has errors of its own
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"model.weights: {source} is not a file, and Hugging Face did not supply it: {cause}\n"
            + _WAYS_OUT
        ) from error


def _torch_name(name: str) -> str:
    *blocks, layer, kind = name.removeprefix("backbone/").split("/")
    prefix = "".join(part.replace("stage", "layer").removeprefix("block") + "." for part in blocks)
    conv, norm = {
        "stem": ("conv1", "bn1"),
        "shortcut": ("downsample.0", "downsample.1"),
    }.get(layer, (layer, layer.replace("conv", "bn")))
    return f"{prefix}{conv}.weight" if kind == "kernel" else f"{prefix}{norm}.{_NORM_NAMES[kind]}"
