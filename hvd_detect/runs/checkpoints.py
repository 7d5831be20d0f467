"""The stored form of a checkpoint: two safetensors files and state.json, with no pickle."""

import json
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save_file

from hvd_detect.config.loading import from_yaml
from hvd_detect.config.model_schema import Targets
from hvd_detect.config.schema import Config
from hvd_detect.data.dataset import DataState
from hvd_detect.data.holdout import Remembered
from hvd_detect.data.files.text_files import as_unicode, refuse_lfs_pointer
from hvd_detect.errors import InputError
from hvd_detect.migrations import FORMAT_VERSION, upgrade_state

Tensors = Mapping[str, np.ndarray]
PerRank = int | tuple[int, ...] | None

_PARTS = ("weights", "optimizer")


class DamagedError(InputError):
    @property
    def damage(self) -> str:
        return "{} is damaged: {}.".format(*self.args)

    def __str__(self) -> str:
        return f"{self.damage} Name an earlier checkpoint's folder instead."


@dataclass(frozen=True)
class Progress:
    step: int = 0  # steps finished
    position: int = 0  # images taken from the stream


@dataclass(frozen=True)
class State:
    progress: Progress
    config: Config
    classes: tuple[str, ...]
    # The ids that the training data gave to each class.
    label_of_id: dict[str, int]
    # As the user gave it. Resuming with the same value keeps the global batch.
    batch_per_rank: PerRank
    order_checksum: int | None
    # What the model learns, so that an export is scored without importing the model's module.
    targets: Targets
    last_step: int | None = None
    canvas: tuple[int, int] | None = None  # which holds most training images
    held_out: tuple[Remembered, ...] = ()  # of each dataset
    train_checksum: int | None = None  # of the training images' names and objects
    # What the user's config file said, so that a later edit shows. None if that is not known.
    config_file: dict[str, Any] | None = None

    @property
    def past(self) -> DataState:
        config = self.config
        return DataState(self.classes, config.data.holdout, self.held_out, config.model.keypoints.names)

    @property
    def class_ids(self) -> list[int]:
        """The data's id of each class, if a float32 holds them all. Of several, the last."""
        id_of_label = {label: id for id, label in self.label_of_id.items()}
        ids = [id_of_label.get(label, "") for label in range(len(self.classes))]
        if all(re.fullmatch("0|[1-9][0-9]{0,6}", id) for id in ids):
            return list(map(int, ids))
        return list(range(1, len(ids) + 1))


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08d}"


def saved_steps(run: Path) -> list[int]:
    names = (re.fullmatch(r"step-(\d{8,})", path.name) for path in run.glob("checkpoints/step-*"))
    return sorted(int(name[1]) for name in names if name)


def holds_checkpoint(path: Path) -> bool:
    return (path / "state.json").exists() or bool(saved_steps(path))


def find_checkpoint(path: Path) -> Path:
    """`path` itself if it is a checkpoint, or else the last one of the run there."""
    if (path / "state.json").exists():
        return path
    if steps := saved_steps(path):
        return checkpoint_path(path, steps[-1])
    problem = "holds no checkpoint" if path.exists() else "does not exist"
    raise InputError(f"{path} {problem}. Give a folder that train wrote to (its --output).")


def describe(state: State) -> dict[str, Any]:
    """The state as state.json holds it."""
    fields = asdict(state)
    return {"format_version": FORMAT_VERSION, **fields.pop("progress"), **fields}


def write_checkpoint(run: Path, state: State, weights: Tensors, optimizer: Tensors) -> None:
    """Writes a checkpoint, whose folder appears whole or not at all, even if the power fails."""
    final = checkpoint_path(run, state.progress.step)
    partial = final.with_name(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        checksums = {}
        for part, tensors in zip(_PARTS, (weights, optimizer), strict=True):
            checksums[part] = _write_tensors(partial / f"{part}.safetensors", tensors)
        text = json.dumps(describe(state) | {"crc32": checksums}, indent=1)
        write_durably(partial / "state.json", text.encode())
        _sync_names(partial)
        partial.rename(final)
        _sync_names(final.parent)
    finally:
        # On a full disk, the room is needed.
        shutil.rmtree(partial, ignore_errors=True)


def _write_tensors(path: Path, tensors: Tensors) -> int:
    """Returns the file's checksum. None of this holds the GIL for long, so training can go on."""
    path.touch()
    usual_mode, checksum = path.stat().st_mode, 0
    try:
        save_file(dict(tensors), path)
    except SafetensorError as error:
        raise OSError(str(error).rpartition(": ")[2]) from error
    # It makes a file that only its owner can read.
    with suppress(OSError):
        path.chmod(usual_mode)
    with path.open("rb") as file:
        while piece := file.read(2**22):
            checksum = zlib.crc32(piece, checksum)
        os.fsync(file.fileno())
    return checksum


def last_good_state(run: Path, with_tensors: bool = True) -> tuple[State | None, dict[int, str]]:
    """The newest checkpoint that reads whole, and what is wrong with each after it."""
    damaged: dict[int, str] = {}
    for step in reversed(saved_steps(run)):
        checkpoint = checkpoint_path(run, step)
        try:
            state = read_state(checkpoint)
            for part in _PARTS if with_tensors else ():
                read_tensors(checkpoint, part)
            return state, damaged
        except DamagedError as error:
            damaged[step] = error.damage
    if damaged:
        raise InputError(
            f"{run} has no good checkpoint, and is left untouched:\n  "
            + "\n  ".join(damaged.values())
            + "\nRestore one from a backup, or use another --output to start afresh."
        )
    return None, damaged


def set_aside(run: Path, step: int, why: str = "damaged") -> Path:
    checkpoint = checkpoint_path(run, step)
    unused = tempfile.mkdtemp(prefix=f"{why}-{checkpoint.name}-", dir=checkpoint.parent)
    return checkpoint.rename(unused)


def remove_checkpoint(run: Path, step: int) -> None:
    # Renamed first, so that a kill leaves no half of a checkpoint under a checkpoint's name.
    doomed = run / "checkpoints" / ".removed"
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(checkpoint_path(run, step).rename(doomed))


def read_state(checkpoint: Path) -> State:
    return read_state_file(checkpoint / "state.json")


def read_state_file(path: Path) -> State:
    stored = _read_description(path)
    with _damaged_if_incomplete(path):
        # YAML reads an escape only for what is not Unicode, such as a byte of a path in Latin-1.
        text = json.dumps(stored["config"], ensure_ascii=False).encode(errors="backslashreplace")
        return State(
            progress=Progress(stored["step"], stored["position"]),
            config=from_yaml(text.decode(), str(path)),
            classes=tuple(map(as_unicode, stored["classes"])),
            label_of_id=stored["label_of_id"],
            batch_per_rank=_list_as_tuple(stored["batch_per_rank"]),
            order_checksum=stored["order_checksum"],
            targets=stored["targets"],
            last_step=stored["last_step"],
            canvas=_list_as_tuple(stored["canvas"]),
            held_out=tuple(map(_list_as_tuple, stored["held_out"])),
            train_checksum=stored["train_checksum"],
            config_file=stored["config_file"],
        )


def _list_as_tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def read_tensors(checkpoint: Path, part: str) -> dict[str, np.ndarray]:
    """The tensors of one `part`: "weights" or "optimizer"."""
    path = checkpoint / f"{part}.safetensors"
    try:
        refuse_lfs_pointer(content := path.read_bytes(), path)
        expected = _read_description(checkpoint / "state.json").get("crc32", {}).get(part)
        if expected not in (None, zlib.crc32(content)):
            raise DamagedError(path, "its checksum is not the one in state.json")
        return load(content)
    except (SafetensorError, OSError) as error:
        raise DamagedError(path, str(error)) from error


def _read_description(path: Path) -> dict[str, Any]:
    """The content of a state.json, in today's format."""
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise DamagedError(path, str(error)) from error
    with _damaged_if_incomplete(path):
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer hvd_detect. Upgrade to read it.")
        return upgrade_state(stored)


@contextmanager
def _damaged_if_incomplete(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError) as error:
        raise DamagedError(path, repr(error)) from error


def _sync_names(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    # Some network and object stores cannot sync a folder, and do not need to.
    with suppress(OSError):
        os.fsync(descriptor)
    os.close(descriptor)


def write_durably(path: Path, content: bytes) -> None:
    """Replace a file in one move, once its bytes are on the disk."""
    scratch = path.with_name(f".{path.name}.partial")
    with scratch.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    scratch.replace(path)
