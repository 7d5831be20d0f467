"""Declares a setting, and turns text into its value. Its type decides, not YAML's guess."""

import math
import re
from collections.abc import Mapping
from dataclasses import field
from functools import lru_cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml

from hvd_detect.errors import InputError, suggestion
from hvd_detect.system.limits import MOST_NESTING

# A value as it is typed: one word, or a list of words.
Text = str | list[str]

MODULE_AND_NAME = r"[\w.]+:\w+"

Auto = Literal["auto"]

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NOTHING = ("", "~", "null", "none")
_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def setting(default: Any, meaning: str, *, od_api: bool = False, **limits: float | str) -> Any:
    """Declares a setting, whose help text is `meaning`.

    `od_api` marks one that exists only to imitate the Object Detection API.
    `limits` are `least`, `most`, `above` and `pattern`. In a list, they hold for each item.
    """
    return field(default=default, metadata={"meaning": meaning, "od_api": od_api, **limits})


def fraction(default: Any, meaning: str, *, od_api: bool = False) -> Any:
    """Declares a setting from 0 to 1."""
    return setting(default, meaning, od_api=od_api, least=0, most=1)


def extensible(default: Any, meaning: str) -> Any:
    """Declares a setting that may name the user's own code, as module:name."""
    return setting(default, meaning, pattern=MODULE_AND_NAME)


def open_section(meaning: str, **limits: float) -> Any:
    """Declares a section whose keys the user chooses."""
    return field(default_factory=dict, metadata={"meaning": meaning, **limits})


def parse(text: Text, kind: Any, limits: Mapping[str, Any]) -> Any:
    """The value of a text. Raises ValueError with the end of a sentence about its key."""
    if kind == Text:
        # The type is that of a user's own dataclass, which is known only once that is imported.
        return [item.strip() for item in text] if isinstance(text, list) else text.strip()
    options = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    # None goes first, or a text setting would swallow it.
    for option in sorted(options, key=lambda option: option is not NoneType):
        try:
            value = _convert(text, option)
        except (ValueError, KeyError):
            continue
        items = value if isinstance(value, tuple) else (value,)
        is_text = option is str or str in get_args(option)
        pattern = limits.get("pattern")
        if is_text and pattern and not all(re.fullmatch(pattern, item) for item in items):
            continue
        for item in items:
            if type(item) in (int, float):
                _check_range(item, limits)
        return value
    words: list[str] = []
    for option in filter(_is_choice, options):
        words += map(str, get_args(option))
    shown = f'"{text}"' if isinstance(text, str) else f"[{', '.join(text)}]"
    expected = describe(kind, limits)
    raise ValueError(f"must be {expected}, not {shown}.{suggestion(str(text), words)}")


def as_text(value: object) -> Text:
    """The text that `parse` turns back into that value."""
    return list(map(str, value)) if isinstance(value, list | tuple) else str(value)


def describe(kind: Any, limits: Mapping[str, Any]) -> str:
    """What a setting of that type takes, in words, such as "a whole number or none"."""
    parts = get_args(kind)
    names_code = "pattern" in limits
    if _is_choice(kind):
        return str(parts[0]) if len(parts) == 1 else f"one of {', '.join(map(str, parts))}"
    if get_origin(kind) is tuple:
        if names_code:
            choices = limits["pattern"].split("|")[:-1]
            return f"a list of {', '.join([*choices, 'module:name'])}"
        count = "" if parts[-1] is ... else f"{len(parts)} "
        item = "name" if parts[0] is str else _NAMES[parts[0]].removeprefix("a ")
        return f"a list of {count}{item}s"
    if parts:
        return " or ".join(describe(part, limits) for part in parts)
    if names_code and kind is str:
        return "module:name"
    return "none" if kind is NoneType else _NAMES[kind]


def _is_choice(kind: Any) -> bool:
    return get_origin(kind) is Literal


def _convert(text: Text, kind: Any) -> Any:
    """The text as a value of one type. Raises ValueError or KeyError if it is none."""
    if get_origin(kind) is tuple:
        kinds = get_args(kind)
        if isinstance(text, str) or not text:
            raise ValueError
        if kinds[-1] is ...:
            kinds = (kinds[0],) * len(text)
        return tuple(_convert(item, each) for item, each in zip(text, kinds, strict=True))
    if not isinstance(text, str):
        raise ValueError
    word = text.strip().lower()
    if kind is NoneType and word in _NOTHING:
        return None
    if _is_choice(kind):
        return {str(choice).lower(): choice for choice in get_args(kind)}[word]
    if kind is bool:
        return _BOOLEANS[word]
    if kind is str and word:
        return "none" if word in _NOTHING else text.strip()
    if kind in (int, float):
        number = float(word)
        if math.isfinite(number) and kind(number) == number:
            return kind(number)
    raise ValueError


def _check_range(number: float, limits: Mapping[str, Any]) -> None:
    if number <= limits.get("above", -math.inf):
        raise ValueError(f"must be above {limits['above']}, not {number}.")
    if number < limits.get("least", -math.inf):
        raise ValueError(f"must be at least {limits['least']}, not {number}.")
    if number > limits.get("most", math.inf):
        raise ValueError(f"must be at most {limits['most']}, not {number}.")


# Planning a run reads the same few files many times over.
@lru_cache(maxsize=64)
def compose(content: bytes | str, source: str) -> yaml.Node | None:
    """Parses YAML into nodes, which keep their text and line. `source` names it in errors."""
    try:
        depth = 0
        for event in yaml.parse(content, yaml.BaseLoader):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            if depth > MOST_NESTING:
                raise InputError(f"{source} is nested beyond the limit of {MOST_NESTING} levels.")
        return yaml.compose(content, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(
            f"{source}, line {line}: not valid YAML: {error.problem}. Write `key: value`, indented "
            "with spaces, and put a Windows path in single quotes."
        ) from error
    except yaml.reader.ReaderError as error:
        raise InputError(f"{source}, byte {error.position}: save the file as UTF-8.") from error
