"""Finds the usual mistakes in a pipeline config. Each would cost a run, and none stops one."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path

from hvd_detect.config.loading import Settings
from hvd_detect.data.formats.label_map import read_label_map
from hvd_detect.od_api.translated_job import NO_LIMIT

# SGD's rate for each image of the batch. The official configs have 0.0003 to 0.002.
_USUAL_RATE, _HIGHEST_RATE = 6e-4, 4e-3


def lint_pipeline(settings: Settings, overrides: Settings, classes: int) -> list[str]:
    paths = settings | overrides
    return [
        *_of_rate(settings | {k: v for k, v in overrides.items() if k.startswith("optimizer.")}),
        *(() if overrides.keys() & {"train.steps", "train.epochs"} else _of_schedule(settings)),
        *_of_records(paths.get("data.path"), paths.get("data.val")),
        *_of_classes(paths.get("data.label_map"), classes),
    ]


def _of_rate(settings: Settings) -> Iterator[str]:
    rate, batch = settings["optimizer.learning_rate"], settings["optimizer.reference_batch"]
    if settings["optimizer.type"] == "sgd" and rate > _HIGHEST_RATE * batch:
        yield (
            f"a learning rate of {rate:g} suits a batch_size near {rate / _USUAL_RATE:.0f}, not "
            f"{batch}. If you cut the batch, cut the rate with it: "
            f"optimizer.learning_rate={_USUAL_RATE * batch:.2g}"
        )


def _of_schedule(settings: Settings) -> Iterator[str]:
    steps, end = settings["train.steps"], settings.get("optimizer.decay_end")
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


def _of_records(train: str | None, val: str | None) -> Iterator[str]:
    train_paths, val_paths = (paths.split(",") if paths else [] for paths in (train, val))
    for paths in (train_paths, val_paths):
        shards = [shard for path in paths if (shard := re.search(r"-of-(\d+)", path))]
        is_named = not any(map(glob.has_magic, paths))
        found = len(paths) if is_named else sum(len(glob.glob(path)) for path in paths)  # noqa: PTH207
        if shards and 0 < found < int(shards[0][1]):
            yield (
                f"{paths[0]} reads {found} of {int(shards[0][1])} shards. For all of them, write "
                "????? in place of the shard's number."
            )
    if both := [
        x for x in train_paths if Path(x).resolve() in [Path(y).resolve() for y in val_paths]
    ]:
        yield f"{both[0]} is both trained on and scored, so the scores will flatter the model."


def _of_classes(label_map: str | None, classes: int) -> Iterator[str]:
    if label_map and Path(label_map).is_file():
        highest = max(map(int, read_label_map(label_map).label_of_id))
        if highest != classes:
            yield (
                f"num_classes is {classes}, but the ids in {label_map} go up to {highest}. "
                "The label map decides."
            )
