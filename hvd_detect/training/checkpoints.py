"""The stored form of a checkpoint: two safetensors files and state.json, with no pickle."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from hvd_detect.config.loading import from_yaml
from hvd_detect.config.schema import Config
from hvd_detect.data.json_files import read_json
from hvd_detect.errors import InputError
from hvd_detect.training.schedule import PerRank, Progress

FORMAT_VERSION = 1
Tensors = Mapping[str, np.ndarray]

_WAY_OUT = "Move that checkpoint's folder away, and the one before it will be used."


@dataclass(frozen=True)
class State:
    progress: Progress
    config: Config
    classes: tuple[str, ...]
    # The ids that the training data gave to each class.
    label_of_id: dict[str, int]
    # As the user gave it. Resuming with the same value keeps the global batch.
    batch_per_rank: PerRank


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08d}"


def saved_steps(run: Path) -> list[int]:
    names = (re.fullmatch(r"step-(\d{8,})", path.name) for path in run.glob("checkpoints/step-*"))
    return sorted(int(name[1]) for name in names if name)


def find_checkpoint(path: Path) -> Path:
    """`path` itself if it is a checkpoint, or else the last one of the run there."""
    if (path / "state.json").exists():
        return path
    if steps := saved_steps(path):
        return checkpoint_path(path, steps[-1])
    problem = "holds no checkpoint" if path.exists() else "does not exist"
    raise InputError(f"{path} {problem}. Give a folder that train wrote to (its --output).")


def write_checkpoint(run: Path, state: State, weights: Tensors, optimizer: Tensors) -> None:
    """The folder appears whole or not at all, even if the power fails."""
    final = checkpoint_path(run, state.progress.step)
    partial = final.with_name(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    description = {
        "format_version": FORMAT_VERSION,
        **asdict(state.progress),
        "classes": state.classes,
        "label_of_id": state.label_of_id,
        "batch_per_rank": state.batch_per_rank,
        "config": asdict(state.config),
    }
    write_durably(partial / "weights.safetensors", save(dict(weights)))
    write_durably(partial / "optimizer.safetensors", save(dict(optimizer)))
    write_durably(partial / "state.json", json.dumps(description, indent=1).encode())
    partial.rename(final)


def remove_checkpoint(run: Path, step: int) -> None:
    # Renamed first, so that a kill leaves no half of a checkpoint under a checkpoint's name.
    doomed = run / "checkpoints" / ".removed"
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(checkpoint_path(run, step).rename(doomed))


def read_state(checkpoint: Path) -> State:
    path = checkpoint / "state.json"
    try:
        stored = read_json(path)
    except InputError as error:
        raise InputError(f"{path} is damaged: {error.__cause__}. {_WAY_OUT}") from error
    try:
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError(f"{checkpoint} was written by a newer hvd_detect. Upgrade to read it.")
        per_rank = stored["batch_per_rank"]
        return State(
            Progress(stored["step"], stored["position"]),
            from_yaml(json.dumps(stored["config"], ensure_ascii=False), str(path)),
            tuple(stored["classes"]),
            stored["label_of_id"],
            tuple(per_rank) if isinstance(per_rank, list) else per_rank,
        )
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error!r}. {_WAY_OUT}") from error


def read_tensors(checkpoint: Path, part: str) -> dict[str, np.ndarray]:
    """`part` is "weights" or "optimizer"."""
    path = checkpoint / f"{part}.safetensors"
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is damaged: {error}. {_WAY_OUT}") from error


def write_durably(path: Path, content: bytes) -> None:
    """Replace a file in one move, once its bytes are on the disk."""
    scratch = path.with_name(f".{path.name}.partial")
    with scratch.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    scratch.replace(path)
