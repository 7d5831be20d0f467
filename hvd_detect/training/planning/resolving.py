"""Replaces each `auto` of a config, and makes its paths hold from any working folder."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hvd_detect.config.keys import DATASET_KEYS, PATH_KEYS, flatten, updated
from hvd_detect.config.loading import Settings
from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.config.schema import Config
from hvd_detect.data.discovery.record_sets import is_pattern, names_records
from hvd_detect.data.formats.layouts import SHAPES
from hvd_detect.distributed.placement import Placement, automatic_settings
from hvd_detect.models.registry import resolve_model
from hvd_detect.runs import checkpoints
from hvd_detect.runs.checkpoints import State
from hvd_detect.weights.pretrained.published import PretrainedSource

# These are no paths, whatever lies in the working folder.
_WEIGHTS_WORDS = ("none", "auto", "imagenet")


def resolve(
    config: Config,
    placements: Sequence[Placement],
    old: State | None,
    published: PretrainedSource | None = None,
) -> Config:
    model, source = config.model, published.config.model if published else None
    if old:
        source = old.config.model if model.init_from else None
    elif fine_tuned := fine_tuned_run(model):
        source = fine_tuned.model
    config = replace(config, model=resolve_model(model, source))
    values, suited = flatten(config), automatic_settings(placements, config.model)
    config = updated(config, {key: suited[key] for key in suited if values[key] == "auto"})
    return updated(config, {"train.allreduce_precision": _allreduce_precision(config)})


def _allreduce_precision(config: Config) -> str:
    """In mixed precision, the gradients have been through 16 bits already."""
    if config.train.allreduce_precision != "auto":
        return config.train.allreduce_precision
    return "float32" if config.train.precision == "float32" else "float16"


def fine_tuned_run(model: ModelConfig) -> Config | None:
    """The config of the run in `model.init_from`, if that is one of ours."""
    if not (model.init_from and checkpoints.holds_checkpoint(Path(model.init_from))):
        return None
    return checkpoints.read_state(checkpoints.find_checkpoint(Path(model.init_from))).config


def with_absolute_paths(config: Config) -> Config:
    values: Settings = {}
    for key, given in flatten(config).items():
        if given and key in PATH_KEYS:
            is_one = isinstance(given, str)
            values[key] = (
                _absolute(key, given) if is_one else tuple(_absolute(key, x) for x in given)
            )
    return updated(config, values)


def _absolute(key: str, text: str) -> str:
    path, parts, is_dataset = Path(text).expanduser(), text.split(","), key in DATASET_KEYS
    if is_dataset and len(parts) > 1 and all(map(names_records, parts)) and not path.exists():
        return ",".join(x if "://" in x else str(Path(x).expanduser().resolve()) for x in parts)
    words = (SHAPES,) if is_dataset else _WEIGHTS_WORDS if key == "model.weights" else ()
    is_path = path.exists() or (key.startswith("data.") and is_pattern(text))
    return str(path.resolve()) if is_path and text not in words and "://" not in text else text
