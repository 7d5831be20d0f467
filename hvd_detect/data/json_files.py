"""Reads users' JSON, with errors that name the file and the entry."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hvd_detect.errors import InputError


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}. "
            "Mend it there, or export the file again."
        ) from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}, byte {error.start}: save the file as UTF-8.") from error


@contextmanager
def reading(path: Path, kind: str, index: int) -> Iterator[None]:
    """Turns a missing or malformed field of one entry into a message."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"{path}, {kind} {index + 1}: {error} is missing. Add it.") from error
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"{path}, {kind} {index + 1}: {error}. Correct it.") from error


def identifier(value: Any) -> str:
    """7, 7.0 and "7" are the same id."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def corners(bbox: Any) -> tuple[float, float, float, float]:
    """COCO's [x, y, width, height] as a box."""
    numbers = [float(number) for number in bbox] if isinstance(bbox, list) else []
    if len(numbers) != 4 or not math.isfinite(sum(numbers)):
        raise ValueError(f"bbox must be [x, y, width, height], not {bbox}")
    x, y, width, height = numbers
    return x, y, x + width, y + height
