"""Imports a backbone's PyTorch weights, from a file or the hub: a ResNet's, or DINOv2's."""

from pathlib import Path

import numpy as np

from hvd_detect.errors import InputError
from hvd_detect.models.backbones.dinov2 import BLOCKS_PER_STAGE, PATCH
from hvd_detect.nn.scope import Variables
from hvd_detect.weights.downloads import UnavailableError, from_hub, is_hub_name
from hvd_detect.weights.imported import Weights
from hvd_detect.weights.torch_files import RESNET, Arrays, Rules, read_tensors, renamed

HUB_FILE = "model.safetensors"
_WAYS_OUT = "Or set model.weights to a .safetensors or .pth file, or to none to train from scratch."

_DINOV2: Rules = [
    (r"^embeddings(\.patch_embeddings\.projection)?$", "backbone.stem"),
    (r"^layernorm$", "backbone.norm"),
    *(
        (
            rf"^encoder\.layer\.{n}\.",
            f"backbone.stage{n // BLOCKS_PER_STAGE + 1}.block{n % BLOCKS_PER_STAGE}.",
        )
        for n in range(4 * BLOCKS_PER_STAGE)
    ),
    (r"attention\.attention|attention(?=\.output)", "attention"),
    (r"output\.dense", "output"),
    (r"\.fc(\d)", r".dense\1"),
    (r"(?:layer_)?(norm|scale)1", r"attention_\1"),
    (r"(?:layer_)?(norm|scale)2", r"mlp_\1"),
]


def import_resnet(source: str, variables: Variables, with_norm: bool) -> Weights:
    """From timm's and torchvision's names, alone or within a detector."""
    within = r"^(model\.backbone\.conv_encoder\.model\.|backbone\.body\.)?(?=conv1|bn1|layer\d)"
    arrays = renamed(_read(source), [(within, "backbone."), *RESNET])
    return fitted_backbone(source, arrays, variables, with_norm)


def import_dinov2(source: str, variables: Variables) -> Weights:
    arrays, stem = renamed(_read(source), _DINOV2), "backbone/stem"
    arrays = {name.replace("lambda1", "scale"): value for name, value in arrays.items()}
    if f"{stem}/cls_token" in arrays:
        arrays.pop(f"{stem}/mask_token", None)
        arrays[f"{stem}/token"] = arrays.pop(f"{stem}/cls_token")[0]
        arrays[f"{stem}/positions"] = arrays.pop(f"{stem}/position_embeddings")[0]
        # Reading a larger patch with this is shrinking the patch, and reading it with theirs.
        shrink = patch_shrinker(arrays[f"{stem}/kernel"].shape[0])
        kernel = np.einsum(
            "ay,bx,abio->yxio", shrink, shrink, arrays[f"{stem}/kernel"], optimize=True
        )
        arrays[f"{stem}/kernel"] = kernel
    own = {name: x for name, x in variables.items() if not name.startswith("backbone/pyramid/")}
    return fitted_backbone(source, arrays, own, with_norm=True)


def patch_shrinker(side: int) -> np.ndarray:
    """Linear interpolation from our patch's side to that one: [side, ours]."""
    centres = (np.arange(side)[:, None] + 0.5) * PATCH / side - 0.5
    return np.maximum(1 - abs(centres - np.arange(PATCH)), 0).astype(np.float32)


def fitted_backbone(source: str, arrays: Arrays, variables: Variables, with_norm: bool) -> Weights:
    """Values for the backbone's variables. A group norm has no use for batch norm's."""
    misfit = "Check that model.backbone and model.backbone_width are those of the weights."
    values = {}
    for name, variable in variables.items():
        is_used = name.endswith(("/kernel", "/depthwise")) or with_norm
        if not name.startswith("backbone/") or not is_used or name.endswith("/reach"):
            continue
        if name not in arrays:
            raise InputError(f"model.weights: {source} has no tensor for {name}. {misfit}")
        values[name] = arrays[name]
        if values[name].shape != tuple(variable.shape):
            raise InputError(
                f"model.weights: {source} gives shape {values[name].shape} for {name}, not "
                f"{variable.shape}. {misfit}"
            )
    # A ResNet-34 holds every tensor of a ResNet-18, and would load as nonsense.
    kernels = (x for x in arrays if x.startswith("backbone/stage") and x.endswith("/kernel"))
    if spare := sorted(set(kernels) - values.keys()):
        raise InputError(f"model.weights: {source} is a deeper network ({spare[0]}). {misfit}")
    return Weights(source, values)


def _read(source: str) -> Arrays:
    path = Path(source).expanduser()
    if path.exists():
        return read_tensors(path / HUB_FILE if path.is_dir() else path)
    if not is_hub_name(source):
        raise InputError(
            f"model.weights: {source} does not exist. Name a file that does.\n{_WAYS_OUT}"
        )
    try:
        return read_tensors(from_hub(source, HUB_FILE, source))
    except UnavailableError as error:
        raise UnavailableError(f"model.weights: {error}\n{_WAYS_OUT}") from error
