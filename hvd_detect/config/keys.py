"""The config seen as dotted keys, such as `train.steps`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import Field, fields, is_dataclass, replace
from functools import cached_property
from typing import Any, TypeVar, get_origin

from hvd_detect.config.schema import Config

Section = TypeVar("Section")


class _FieldsByKey(Mapping[str, Field[Any]]):
    """Some of the config's fields. They are listed on first use, when all families are known."""

    def __init__(self, is_wanted: Callable[[Field[Any]], bool]) -> None:
        self._is_wanted = is_wanted

    @cached_property
    def _fields(self) -> dict[str, Field[Any]]:
        return {key: field for key, field, _ in _leaves(Config()) if self._is_wanted(field)}

    def __getitem__(self, key: str) -> Field[Any]:
        return self._fields[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)


def _leaves(section: Any, prefix: str = "") -> Iterator[tuple[str, Field[Any], Any]]:
    """The key, field and value of each setting in a section and in the sections within it."""
    for field in fields(section):
        value = getattr(section, field.name)
        if is_dataclass(value):
            yield from _leaves(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field, value


def _is_open_section(field: Field[Any]) -> bool:
    return get_origin(field.type) is dict


FIELDS = _FieldsByKey(lambda field: not _is_open_section(field))
# The sections whose keys the user chooses, such as optimizer.rate_factors.
OPEN_SECTIONS = _FieldsByKey(_is_open_section)
# The settings that may name the user's own code.
EXTENSIBLE = _FieldsByKey(lambda field: "pattern" in field.metadata)

DATASET_KEYS = ("data.path", "data.more", "data.val", "data.more_val")
DATA_PATH_KEYS = (*DATASET_KEYS, "data.label_map")
PATH_KEYS = (*DATA_PATH_KEYS, "model.weights", "model.init_from")
# The two ways to give a run's length, and the two to give its batch.
LENGTH_KEYS = ("train.epochs", "train.steps")
BATCH_KEYS = ("train.batch_per_rank", "train.global_batch")


def flatten(config: Config) -> dict[str, Any]:
    """The value of each key."""
    values: dict[str, Any] = {}
    for key, field, value in _leaves(config):
        if _is_open_section(field):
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
        name, _, inner_key = key.partition(".")
        if inner_key:
            value = updated(getattr(result, name), {inner_key: value})
        result = replace(result, **{name: value})
    return result


def differences(old: Config, new: Config) -> dict[str, str]:
    """For each key that differs, the words "key: old -> new".

    Sections that the new model does not read are left out, as they are from its config.yaml.
    """
    before = flatten(old)
    after = flatten(new)
    foreign = tuple(f"model.{section}." for section in new.model.foreign_sections())
    return {
        key: f"{key}: {before.get(key)} -> {after.get(key)}"
        for key in before | after
        if before.get(key) != after.get(key) and not key.startswith(foreign)
    }
