"""A PyTorch model's tensors: reads them from a file, and brings them into our names and layouts."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from hvd_detect.data.files.text_files import refuse_lfs_pointer, start_of
from hvd_detect.errors import InputError
from hvd_detect.weights.pth import Foreign, read_pth

Arrays = dict[str, np.ndarray]
# Substitutions on a layer's name, made in order. The dots that remain become slashes.
Rules = Sequence[tuple[str, str]]

PICKLED = (".pth", ".pt", ".bin")
# Where training scripts keep the model, beside their optimizer. Averaged weights come first.
_HOLDERS = ("ema", "module", "model", "state_dict", "model_state_dict")
_KINDS = {"running_mean": "mean", "running_var": "variance"}
# These follow from the settings, or change no output.
_UNUSED = ("num_batches_tracked", "num_points_scale", ".k_proj.bias", ".key.bias")

RESNET: Rules = [
    (r"^backbone\.(conv|bn)1$", "backbone.stem"),
    (r"^backbone\.layer(\d)\.(\d+)", r"backbone.stage\1.block\2"),
    (r"^(backbone.*)\.bn(\d)$", r"\1.conv\2"),
    (r"^(backbone.*)\.downsample\.\d$", r"\1.shortcut"),
]


def read_tensors(path: Path) -> Arrays:
    """The tensors of a .safetensors file or of a pickled state_dict, under the file's names."""
    refuse_lfs_pointer(start_of(path).encode(), path)
    is_pickled = path.suffix in PICKLED
    try:
        saved = read_pth(path) if is_pickled else load_file(path)
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(
            f"{path} cannot be read as {'a PyTorch file' if is_pickled else 'safetensors'} "
            f"({str(error)[:200]}). If it is cut short, delete it and fetch it anew."
        ) from error
    while isinstance(saved, dict) and (
        held := [saved[key] for key in _HOLDERS if isinstance(saved.get(key), dict | Foreign)]
    ):
        saved = held[0]
    if not isinstance(saved, dict):
        raise InputError(
            f"{path} holds a whole {type(saved).__name__}, which only its own code can rebuild. "
            "Save its tensors instead: torch.save(model.state_dict(), FILE)."
        )
    return {
        # DistributedDataParallel and torch.compile each add a prefix.
        re.sub(r"^(module\.|_orig_mod\.)+", "", str(key)): value.astype(np.float32, copy=False)
        for key, value in saved.items()
        if isinstance(value, np.ndarray)
    }


def renamed(tensors: Mapping[str, np.ndarray], rules: Rules) -> Arrays:
    arrays = {}
    for key, value in tensors.items():
        layer, _, kind = key.rpartition(".")
        if key.endswith(_UNUSED):
            continue
        for pattern, replacement in rules:
            layer = re.sub(pattern, replacement, layer)
        if kind == "weight":
            kind, value = _weight(value)
        arrays[f"{layer.replace('.', '/')}/{_KINDS.get(kind, kind)}"] = value
    return arrays


def take_outputs(arrays: Arrays, layer: str, columns: Sequence[int] | np.ndarray) -> None:
    """Leaves a layer with those of its outputs, in that order."""
    for name in (f"{layer}/kernel", f"{layer}/bias"):
        arrays[name] = arrays[name][..., columns]


def count_of(arrays: Arrays, pattern: str) -> int:
    """How many layers' names begin with `pattern` and a number."""
    return len({found[0] for name in arrays if (found := re.match(rf"{pattern}\d+", name))})


def resnet_settings(arrays: Arrays) -> dict[str, object]:
    is_bottleneck = "backbone/stage1/block0/conv3/kernel" in arrays
    depth = 2 + (2 + is_bottleneck) * count_of(arrays, r"backbone/stage\d/block")
    width = arrays["backbone/stem/kernel"].shape[-1]
    return {"model.backbone": f"resnet{depth}", "model.backbone_width": width}


def _weight(value: np.ndarray) -> tuple[str, np.ndarray]:
    if value.ndim != 4:
        return "scale" if value.ndim == 1 else "kernel", value.T
    if value.shape[1] == 1:
        return "depthwise", value.transpose(2, 3, 0, 1)
    return "kernel", value.transpose(2, 3, 1, 0)
