"""Reads users' JSON, with errors that name the file and the entry."""

import gc
import io
import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import rapidjson

from hvd_detect.data.files.text_files import LFS_POINTER, check_length, number, refuse_lfs_pointer
from hvd_detect.data.problems import DataError

ENTRY_FAULTS = (KeyError, TypeError, ValueError, AttributeError, OverflowError)


def read_json(
    path: Path, each_object: Callable[[dict[str, Any]], Any] | None = None, limit: float = math.inf
) -> Any:
    """A JSON file's content. Python's parser takes twice as long, and holds the whole text."""
    numbers = rapidjson.NM_NATIVE | rapidjson.NM_NAN
    # The collector would walk millions of new objects again and again, and find no cycle.
    gc.disable()
    try:
        check_length(path, path.stat().st_size, limit)
        with _as_text(path) as text:
            return rapidjson.load(text, object_hook=each_object, number_mode=numbers)
    except OSError as error:
        raise DataError(path, "", f"cannot be read: {error.strerror}.") from error
    except UnicodeError as error:
        raise DataError(path, "", "is not UTF-8. Save the file as UTF-8.") from error
    except ValueError as error:
        raise _syntax_error(path, error) from error
    except RecursionError as error:
        raise DataError(path, "", "is nested beyond the limit of about 1,000 levels.") from error
    finally:
        gc.enable()


def _as_text(path: Path, errors: str = "strict") -> TextIO:
    """Opened once, since a pipe can be read only once."""
    start = (file := path.open("rb")).peek()
    if start.startswith(LFS_POINTER.encode()):
        file.close()
        refuse_lfs_pointer(start, path)
    return io.TextIOWrapper(file, json.detect_encoding(start[:4]), errors)


def _syntax_error(path: Path, error: ValueError) -> DataError:
    offset, cause = re.findall(r"(?:offset (\d+): )?([^:]*?)\.?$", str(error))[0]
    fix = "Mend it there, or export the file again."
    if not path.is_file():
        return DataError(path, f"byte {offset or 0}", f"not valid JSON: {cause}. {fix}")
    with _as_text(path, "replace") as text:
        before = text.read(int(offset or 0)).encode()[: int(offset or 0)]
    line, column = before.count(b"\n") + 1, len(before) - before.rfind(b"\n")
    return DataError(path, f"line {line}, column {column}", f"not valid JSON: {cause}. {fix}")


@contextmanager
def at_entry(path: Path, kind: str, index: int) -> Iterator[None]:
    try:
        yield
    except ENTRY_FAULTS as error:
        raise entry_error(path, kind, index, error) from error


def entry_error(path: Path | str, kind: str, index: int, error: Exception) -> DataError:
    return DataError(path, f"{kind} {index + 1}", described(error))


def described(error: Exception) -> str:
    """Turns a missing or malformed field into a message."""
    if isinstance(error, KeyError):
        return f"{error} is missing. Add it."
    text = str(error)[:1000]
    return text if ". " in text and text.endswith(".") else f"{text.rstrip('.')}. Correct it."


def image_side(entry: dict[str, Any], key: str) -> int:
    """Zero stands for one that is not given."""
    value = entry.get(key) or 0
    return max(value if type(value) is int else int(number(str(value), key)), 0)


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
