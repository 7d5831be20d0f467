"""Replaces each `auto` of a config, and makes its paths hold from any working folder."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hvd_detect.config.keys import flatten, updated
from hvd_detect.config.loading import Settings
from hvd_detect.config.schema import Config, ModelConfig
from hvd_detect.data.formats.layouts import SHAPES
from hvd_detect.data.formats.record_sets import is_pattern, names_records
from hvd_detect.distributed.placement import Placement, automatic_settings
from hvd_detect.models.registry import resolve_model
from hvd_detect.stored import checkpoints
from hvd_detect.stored.checkpoints import State

_PATH_KEYS = ("data.path", "data.val", "data.label_map", "model.weights", "model.init_from")
# Values of those keys that are no paths, whatever lies in the working folder.
_WORDS = {
    "data.path": (SHAPES,),
    "data.val": (SHAPES,),
    "model.weights": ("none", "auto", "imagenet"),
}


def resolve(config: Config, placements: Sequence[Placement], old: State | None) -> Config:
    config = updated(config, _absolute_paths(config))
    model, source = config.model, None
    if old:
        model = _as_it_began(model, old.config.model)
        source = old.config.model if model.init_from else None
    elif model.init_from and checkpoints.holds_checkpoint(Path(model.init_from)):
        checkpoint = checkpoints.find_checkpoint(Path(model.init_from))
        source = checkpoints.read_state(checkpoint).config.model
    config = replace(config, model=resolve_model(model, source))
    values, suited = flatten(config), automatic_settings(placements, config.model)
    return updated(config, {key: suited[key] for key in suited if values[key] == "auto"})


def _absolute_paths(config: Config) -> Settings:
    values = flatten(config)
    paths = {key: Path(values[key]).expanduser() for key in _PATH_KEYS if values[key]}
    resolved: Settings = {
        key: str(path.resolve())
        for key, path in paths.items()
        if (path.exists() or (key.startswith("data.") and is_pattern(values[key])))
        and values[key] not in _WORDS.get(key, ())
        and "://" not in values[key]
    }
    for key in ("data.path", "data.val"):
        parts = (values[key] or "").split(",")
        if len(parts) > 1 and all(map(names_records, parts)) and not paths[key].exists():
            whole = (x if "://" in x else str(Path(x).expanduser().resolve()) for x in parts)
            resolved[key] = ",".join(whole)
    return resolved


def _as_it_began(model: ModelConfig, old: ModelConfig) -> ModelConfig:
    """A resumed model's settings. It needs its first weights no more, so they may be gone."""
    kept = {}
    for key in ("init_from", "weights"):
        given, stored = getattr(model, key), getattr(old, key)
        is_gone = given and stored and not Path(given).expanduser().exists()
        if is_gone and Path(given).expanduser().resolve() == Path(stored):
            kept[key] = stored
    if model.backbone_padding == "auto":
        kept["backbone_padding"] = old.backbone_padding
    return updated(model, kept)
