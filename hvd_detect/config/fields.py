"""How a setting is declared: a dataclass field that carries its meaning and its range."""

from dataclasses import field
from typing import Any, Literal

MODULE_AND_NAME = r"[\w.]+:\w+"

Auto = Literal["auto"]


def setting(default: Any, meaning: str, **limits: float | str) -> Any:
    """A field. `limits` are `least`, `most`, `above` and `pattern`; they hold for each item."""
    return field(default=default, metadata={"meaning": meaning, **limits})


def extensible(default: Any, meaning: str) -> Any:
    """A field that may name the user's own code, as module:name."""
    return setting(default, meaning, pattern=MODULE_AND_NAME)


def open_section(meaning: str, **limits: float) -> Any:
    """A section whose keys the user chooses."""
    return field(default_factory=dict, metadata={"meaning": meaning, **limits})


def fraction(default: Any, meaning: str) -> Any:
    return setting(default, meaning, least=0, most=1)
