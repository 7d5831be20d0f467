"""Reads what torch.save wrote, without PyTorch.

Such a file is a pickle, which names functions to call. None is imported here: the few that make a
tensor have stand-ins, and every other name gives an object that does nothing.
"""

import io
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np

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
