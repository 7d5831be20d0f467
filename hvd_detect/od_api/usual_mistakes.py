"""Warns of the usual mistakes in a pipeline config, which waste a run without stopping it."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path

from hvd_detect.config.loading import Settings
from hvd_detect.data.formats.label_map import read_label_map
from hvd_detect.od_api.translated_job import NO_LIMIT

# SGD's learning rate for each image of the batch. The official configs have 0.0003 to 0.002.
_USUAL_RATE = 6e-4
_HIGHEST_RATE = 4e-3


def find_mistakes(settings: Settings, overrides: Settings, num_classes: int) -> list[str]:
    """Returns a warning for each mistake in a translated pipeline that `overrides` do not mend."""
    overridden = settings | overrides
    train_paths = _paths_in(overridden.get("data.path"))
    val_paths = _paths_in(overridden.get("data.val"))

    warnings = list(_rate_too_high(overridden))
    if "train.steps" not in overrides and "train.epochs" not in overrides:
        warnings += _length_unlike_schedule(settings)
    warnings += _shards_left_out(train_paths)
    warnings += _shards_left_out(val_paths)
    warnings += _scored_on_training_data(train_paths, val_paths)
    warnings += _classes_unlike_label_map(overridden.get("data.label_map"), num_classes)
    return warnings


def _paths_in(setting: str | None) -> list[str]:
    return setting.split(",") if setting else []


def _rate_too_high(settings: Settings) -> Iterator[str]:
    rate = settings["optimizer.learning_rate"]
    batch = settings["optimizer.reference_batch"]
    if settings["optimizer.type"] == "sgd" and rate > _HIGHEST_RATE * batch:
        yield (
            f"a learning rate of {rate:g} suits a batch_size near {rate / _USUAL_RATE:.0f}, not "
            f"{batch}. If you cut the batch, cut the rate with it: "
            f"optimizer.learning_rate={_USUAL_RATE * batch:.2g}"
        )


def _length_unlike_schedule(settings: Settings) -> Iterator[str]:
    steps = settings["train.steps"]
    end = settings.get("optimizer.decay_end")
    if steps == NO_LIMIT:
        yield "no number of steps is set, so it trains until you stop it."
    if end and steps > end:
        yield f"the rate is 0 from total_steps={end} on, and the run goes further. Make them agree."
    elif steps <= settings["optimizer.warmup_steps"]:
        yield f"the run ends at step {steps}, within its warm-up. Lower warmup_steps."
    elif end and steps < end:
        yield f"the run ends at step {steps}, but the rate decays until total_steps={end}."
    elif steps <= min(settings.get("optimizer.factor_steps", [0])):
        yield f"the run ends at step {steps}, before its schedule first changes the rate."


def _shards_left_out(paths: list[str]) -> Iterator[str]:
    shard_name = re.search(r"-of-(\d+)", ",".join(paths))
    if not shard_name:
        return
    shards = int(shard_name[1])
    if any(map(glob.has_magic, paths)):
        found = sum(len(glob.glob(path)) for path in paths)  # noqa: PTH207
    else:
        found = len(paths)
    if 0 < found < shards:
        yield (
            f"{paths[0]} reads {found} of {shards} shards. For all of them, write ????? in place "
            "of the shard's number."
        )


def _scored_on_training_data(train_paths: list[str], val_paths: list[str]) -> Iterator[str]:
    for path in train_paths:
        if any(Path(path).resolve() == Path(scored).resolve() for scored in val_paths):
            yield f"{path} is both trained on and scored, so the scores will flatter the model."
            return


def _classes_unlike_label_map(label_map: str | None, num_classes: int) -> Iterator[str]:
    if label_map and Path(label_map).is_file():
        highest_id = max(map(int, read_label_map(label_map).label_of_id))
        if highest_id != num_classes:
            yield (
                f"num_classes is {num_classes}, but the ids in {label_map} go up to {highest_id}. "
                "The label map decides."
            )
