"""Reads users' JSON, with errors that name the file and the entry."""

import gc
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hvd_detect.data.problems import DataError

ENTRY_FAULTS = (KeyError, TypeError, ValueError, AttributeError, OverflowError)


def read_json(path: Path, each_object: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    # The collector would walk millions of new objects again and again, and find no cycle.
    gc.disable()
    try:
        return json.loads(path.read_bytes(), object_hook=each_object)
    except OSError as error:
        raise DataError(path, "", f"cannot be read: {error.strerror}.") from error
    except json.JSONDecodeError as error:
        text = f"not valid JSON: {error.msg}. Mend it there, or export the file again."
        raise DataError(path, f"line {error.lineno}, column {error.colno}", text) from error
    except UnicodeDecodeError as error:
        raise DataError(path, f"byte {error.start}", "save the file as UTF-8.") from error
    except RecursionError as error:
        raise DataError(path, "", "is nested beyond the limit of about 1,000 levels.") from error
    except ValueError as error:
        raise DataError(path, "", "holds a number of thousands of digits.") from error
    finally:
        gc.enable()


@contextmanager
def reading(path: Path, kind: str, index: int) -> Iterator[None]:
    try:
        yield
    except ENTRY_FAULTS as error:
        raise entry_error(path, kind, index, error) from error


def entry_error(path: Path | str, kind: str, index: int, error: Exception) -> DataError:
    """Turns a missing or malformed field of one entry into a message."""
    text = (
        f"{error} is missing. Add it." if isinstance(error, KeyError) else f"{error}. Correct it."
    )
    return DataError(path, f"{kind} {index + 1}", text.replace(".. ", ". "))


def identifier(value: Any) -> str:
    """7, 7.0 and "7" are the same id."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def corners(bbox: Any) -> tuple[float, float, float, float]:
    """COCO's [x, y, width, height] as a box."""
    numbers = list(map(float, bbox)) if isinstance(bbox, list) else []
    if len(numbers) != 4 or not math.isfinite(sum(numbers)):
        raise ValueError(f"bbox must be [x, y, width, height], not {bbox}")
    x, y, width, height = numbers
    return x, y, x + width, y + height
