"""Turns what an earlier release stored into today's form, as it is read.

This is the only file that knows of older formats. It writes nothing, so a read-only run opens too.
To change the format of a checkpoint's state, add a step to `_STEPS`.
"""

import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

Stored = dict[str, Any]


def upgrade_state(stored: Stored) -> Stored:
    """The content of a state.json of any earlier format, in today's format."""
    for step in _STEPS[stored["format_version"] - 1 :]:
        stored = step(stored)
    return stored | {"format_version": FORMAT_VERSION}


def missing_from_run_config(keys: Sequence[str]) -> dict[str, str]:
    """The settings that a run's config.yaml with these keys leaves out, but was trained with."""
    if "model.backbone_padding" in keys:
        return {}
    return {"model.backbone_padding": "same"}


def is_same_validation_data(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two `val` records of metrics.jsonl were scored on the same data."""
    if "val_checksum" in first and "val_checksum" in second:
        return first["val_checksum"] == second["val_checksum"]
    # The first records held no checksum, only the number of objects in each class.
    return _object_counts(first) == _object_counts(second)


def _object_counts(record: Mapping[str, Any]) -> dict[str, int]:
    return {name: scores["objects"] for name, scores in record.get("classes", {}).items()}


def _from_format_1(stored: Stored) -> Stored:
    """Format 1 gained keys as it went, and never said which file had described the run."""
    config = stored["config"]
    # Before these were settings, a user's backbone was padded throughout and all sums were exact.
    model = {"backbone_padding": "same"} | config["model"]
    train = {"allreduce_precision": "float32"} | config["train"]
    targets = {"mask_rcnn": "masks", "classifier": "classes"}.get(model["type"], "boxes")
    unknown = ("order_checksum", "train_checksum", "last_step", "canvas", "config_file")
    defaults = dict.fromkeys(unknown) | {"targets": targets, "crc32": {}}
    dropped = ("backbone_allowed", "first_rules", "first_translation")
    kept = {key: value for key, value in stored.items() if key not in dropped}
    changed = {
        "config": config | {"model": model, "train": train},
        "held_out": _held_out_of_format_1(stored),
    }
    return defaults | kept | changed


def _held_out_of_format_1(stored: Stored) -> list[Any]:
    """Each dataset's held-out names or, where they are missing, the draw that chose them."""
    data = stored["config"]["data"]
    draw = partial(_draw_of_format_1, data["holdout"], stored.get("first_rules", True))
    if "held_out" not in stored:
        return [[] if data["val"] else draw]
    return [draw if names is None else names for names in stored["held_out"]]


def _draw_of_format_1(
    fraction: float, by_id: bool, ids: Sequence[str], file_keys: Sequence[str]
) -> list[int]:
    """The indices of the images that the run held out: those with the lowest checksums."""
    names = ids if by_id else file_keys
    checksums = [zlib.crc32(name.encode(errors="surrogatepass")) for name in names]
    count = min(round(fraction * len(names)), len(names) - 1)
    return sorted(range(len(names)), key=checksums.__getitem__)[:count]


# The first step upgrades format 1, the second format 2, and so on.
_STEPS: tuple[Callable[[Stored], Stored], ...] = (_from_format_1,)
FORMAT_VERSION = len(_STEPS) + 1
