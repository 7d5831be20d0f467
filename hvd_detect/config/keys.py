"""The config seen as dotted keys, such as `train.steps`."""

from collections.abc import Mapping
from dataclasses import Field, fields, is_dataclass, replace
from typing import Any, TypeVar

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


FIELDS = {key: field for key, (field, _) in _leaves(Config()).items()}


def flatten(config: Config) -> dict[str, Any]:
    return {key: value for key, (_, value) in _leaves(config).items()}


def updated(section: Section, values: Mapping[str, Any]) -> Section:
    """A copy with the given keys replaced."""
    result: Any = section
    for key, value in values.items():
        name, _, rest = key.partition(".")
        inner = updated(getattr(result, name), {rest: value}) if rest else value
        result = replace(result, **{name: inner})
    return result


def differences(old: Config, new: Config) -> dict[str, str]:
    """For each key that differs, the words "key: old -> new"."""
    before, after = flatten(old), flatten(new)
    changed = [key for key in before if before[key] != after[key]]
    return {key: f"{key}: {before[key]} -> {after[key]}" for key in changed}
