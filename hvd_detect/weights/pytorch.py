"""A PyTorch model's tensors: reads them from a file, and brings them into our names and layouts."""

import io
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file

from hvd_detect.data.files.text_files import refuse_lfs_pointer, start_of
from hvd_detect.errors import InputError
from hvd_detect.models.backbones.dinov2 import BLOCKS_PER_STAGE, PATCH
from hvd_detect.nn.scope import Variables
from hvd_detect.weights.downloads import UnavailableError, from_hub, is_hub_name
from hvd_detect.weights.weights import Weights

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


_TYPES = {"Float": "<f4", "Double": "<f8", "Half": "<f2", "BFloat16": ml_dtypes.bfloat16}
_TYPES |= {"Long": "<i8", "Int": "<i4", "Short": "<i2", "Char": "i1", "Byte": "u1", "Bool": "?"}
_STORAGES = {f"{name}Storage": np.dtype(kind) for name, kind in _TYPES.items()}
_OLD_MAGIC = 0x1950A86A20F9469CFC6C

# From a storage's key, type and length to its values.
_Storage = Callable[[str, np.dtype, int], np.ndarray]


class Foreign:
    """Stands in for an object of any class that is not plain data."""

    def __init__(self, *_: object, **__: object) -> None: ...
    def __setstate__(self, _: object) -> None: ...
    def __setitem__(self, *_: object) -> None: ...
    def extend(self, _: object) -> None: ...


def read_pth(path: Path) -> Any:
    """The file's object, with arrays for its tensors."""
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        return _read_zip(file) if is_zip else _read_old(file)


def _read_zip(file: IO[bytes]) -> Any:
    with zipfile.ZipFile(file) as archive:
        root = archive.namelist()[0].partition("/")[0]
        storages: dict[str, np.ndarray] = {}

        def storage(key: str, kind: np.dtype, _: int) -> np.ndarray:
            if key not in storages:
                storages[key] = np.frombuffer(archive.read(f"{root}/data/{key}"), kind)
            return storages[key]

        return _Unpickler(io.BytesIO(archive.read(f"{root}/data.pkl")), storage).load()


def _read_old(file: IO[bytes]) -> Any:
    """Before PyTorch 1.6: five pickles, and then each storage's length and bytes."""
    storages: dict[str, np.ndarray] = {}

    def storage(key: str, kind: np.dtype, length: int) -> np.ndarray:
        return storages.setdefault(key, np.zeros(length, kind))

    if _Unpickler(file, storage).load() != _OLD_MAGIC:
        raise ValueError("it does not begin as PyTorch's files do")
    *_, saved, keys = (_Unpickler(file, storage).load() for _ in range(4))
    for key in keys:
        file.read(8)
        storages[key][:] = np.frombuffer(file.read(storages[key].nbytes), storages[key].dtype)
    return saved


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], storage: _Storage) -> None:
        super().__init__(file)
        self._storage = storage

    def find_class(self, module: str, name: str) -> Any:
        # These are made anew, as a pickle may set attributes on whatever it is given.
        stand_ins = {
            "collections.OrderedDict": OrderedDict,
            "torch._utils._rebuild_tensor_v2": lambda *given: _view(*given[:4]),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        }
        if module == "torch" and name in _STORAGES:
            return name
        return stand_ins.get(f"{module}.{name}") or type(name, (Foreign,), {})

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] != "storage":
            return saved[1]
        _, kind, key, _, length, *_ = saved
        return self._storage(key, _STORAGES[kind], length)


def _view(
    storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> np.ndarray:
    """NumPy checks that the view stays inside its buffer."""
    size, buffer = storage.itemsize, storage.view(np.uint8).data
    return np.ndarray(shape, storage.dtype, buffer, offset * size, [x * size for x in strides])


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
