"""How a setting is declared: as a dataclass field that carries its help text and its range."""

from dataclasses import field
from typing import Any, Literal

MODULE_AND_NAME = r"[\w.]+:\w+"

Auto = Literal["auto"]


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
