"""The config seen as dotted keys, such as `train.steps`."""

from collections.abc import Mapping
from dataclasses import Field, fields, is_dataclass, replace
from typing import Any, TypeVar, get_origin

from hvd_detect.config.schema import Config

Section = TypeVar("Section")


def _leaves(section: Any, prefix: str = "") -> dict[str, tuple[Field[Any], Any]]:
    found: dict[str, tuple[Field[Any], Any]] = {}
    for field in fields(section):
        value = getattr(section, field.name)
        if is_dataclass(value):
            found |= _leaves(value, f"{prefix}{field.name}.")
        else:
            found[prefix + field.name] = field, value
    return found


_ALL = {key: field for key, (field, _) in _leaves(Config()).items()}
# Those whose keys the user chooses, such as optimizer.rate_factors.
OPEN_SECTIONS = {key: field for key, field in _ALL.items() if get_origin(field.type) is dict}
FIELDS = {key: field for key, field in _ALL.items() if key not in OPEN_SECTIONS}
DATASET_KEYS = ("data.path", "data.more", "data.val", "data.more_val")
DATA_PATH_KEYS = (*DATASET_KEYS, "data.label_map")
PATH_KEYS = (*DATA_PATH_KEYS, "model.weights", "model.init_from")


def flatten(config: Config) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, (_, value) in _leaves(config).items():
        if key in OPEN_SECTIONS:
            values |= {f"{key}.{name}": each for name, each in value.items()}
        else:
            values[key] = value
    return values


def updated(section: Section, values: Mapping[str, Any]) -> Section:
    """A copy of the section with the given keys replaced."""
    result: Any = section
    if isinstance(section, dict):
        return result | dict(values)
    for key, value in values.items():
        name, _, rest = key.partition(".")
        inner = updated(getattr(result, name), {rest: value}) if rest else value
        result = replace(result, **{name: inner})
    return result


def differences(old: Config, new: Config) -> dict[str, str]:
    """For each key that differs, the words "key: old -> new"."""
    before, after = flatten(old), flatten(new)
    changed = [key for key in before | after if before.get(key) != after.get(key)]
    return {key: f"{key}: {before.get(key)} -> {after.get(key)}" for key in changed}
