"""Reads users' text files, and the numbers in them. Text is UTF-8, and nothing else is tried."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hvd_detect.data.problems import DataError
from hvd_detect.system.limits import MOST_LINES, MOST_TABLE_BYTES, MOST_TEXT_BYTES

LFS_POINTER = "version https://git-lfs"
PEEK_BYTES = 2**20
NOT_UTF_8 = "is not UTF-8. Save the file as UTF-8."

_ENCODING = "utf-8-sig"  # UTF-8, with or without a byte-order mark
_LONGEST_LINE = 10**6
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
_THOUSANDS_OR_DECIMALS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def read_bytes(path: Path, limit: float = MOST_TEXT_BYTES) -> bytes:
    try:
        check_length(path, path.stat().st_size, limit)
        content = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from error
    refuse_lfs_pointer(content, path)
    return content


def as_text(content: bytes, path: Path | str) -> str:
    """Decodes the content of the file at `path`."""
    try:
        text = content.decode(_ENCODING)
    except UnicodeDecodeError as error:
        raise _not_utf_8(path, error) from error
    if "\0" in text:
        raise DataError(path, "", "holds zero bytes. Save the file as UTF-8 text.")
    return text


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Returns the lines that are not blank, stripped, and each with its number."""
    lines = as_text(read_bytes(path), path).splitlines()
    if len(lines) > MOST_LINES:
        text = f"is above the limit of {MOST_LINES:,} lines. Is it the right file?"
        raise DataError(path, "", text)
    return [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]


def stream_lines(path: Path) -> Iterator[str]:
    """Yields the lines of a table, which may be too large to hold at once."""
    count = 0
    try:
        check_length(path, path.stat().st_size, MOST_TABLE_BYTES)
        with path.open(encoding=_ENCODING) as file:
            while line := file.readline(_LONGEST_LINE):
                count += 1
                if count == 1:
                    refuse_lfs_pointer(line.encode(), path)
                if "\0" in line:
                    raise DataError(path, f"line {count}", NOT_UTF_8)
                if len(line) == _LONGEST_LINE:
                    text = "is above the limit of a million characters. Is it the right file?"
                    raise DataError(path, f"line {count}", text)
                yield line
    except UnicodeDecodeError as error:
        raise _not_utf_8(path, error, lines_before=count) from error
    except OSError as error:
        raise unreadable(path, error) from error


def _not_utf_8(path: Path | str, error: UnicodeDecodeError, lines_before: int = 0) -> DataError:
    """`lines_before` counts the lines before the piece of the file that failed to decode."""
    up_to_fault = error.object[: error.start + 1]
    line = lines_before + len(up_to_fault.splitlines())
    return DataError(path, f"line {line}", NOT_UTF_8)


def start_of(path: Path) -> str:
    """Returns enough of a file's text to recognise its format, or "" if it cannot be read."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return legible_text(file.read(PEEK_BYTES))
    return ""


def legible_text(start: bytes) -> str:
    """Decodes the start of any file, and drops what is not text.

    This only serves to recognise a format. That format's reader then reports any fault.
    """
    return start.replace(b"\0", b"").decode(_ENCODING, "ignore")


def first_words(text: str) -> list[str]:
    """Returns the words of the first line that is not blank."""
    lines = text.lstrip()[: 2**12].splitlines()
    return lines[0].split() if lines else []


def unreadable(path: Path | str, error: OSError) -> DataError:
    return DataError(path, "", f"cannot be read: {error.strerror}.")


def refuse_lfs_pointer(start: bytes, path: Path | str) -> None:
    if start.startswith(LFS_POINTER.encode()):
        text = "is a Git LFS pointer, not the file itself. In its repository, run: git lfs pull"
        raise DataError(path, "", text)


def check_length(path: Path | str, length: int, limit: float = MOST_TEXT_BYTES) -> None:
    if length > limit:
        text = f"is above the limit of {limit / 2**20:g} MiB for such a file. Is it the right one?"
        raise DataError(path, "", text)


def as_unicode(name: str) -> str:
    r"""A file's name may hold bytes that are not UTF-8. This spells them out, as in caf\xe9."""
    return re.sub("[\ud800-\udfff]", lambda found: f"\\x{ord(found[0]) & 0xFF:02x}", name)


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def parse_number(text: str, name: str) -> float:
    """Parses a number with a decimal point or comma. A ValueError calls the value `name`."""
    text = text.strip()
    with_point = text.replace(",", ".")
    if _THOUSANDS_OR_DECIMALS.fullmatch(text):
        raise ValueError(
            f'{name} "{text}" may be {text.replace(",", "")} or {with_point}. '
            "Write it without the comma."
        )
    if is_number(text) and math.isfinite(value := float(with_point)):
        return value
    raise ValueError(f'{name} must be a number such as 12.5, not "{text[:40]}".')


def parse_pixels(text: str, name: str) -> int:
    """Parses a whole number of pixels, such as an image's width. It is 0 if it is not given."""
    if not text.strip():
        return 0
    value = parse_number(text, name)
    if not value.is_integer():
        raise ValueError(f'{name} must be whole pixels, without separators, not "{text.strip()}".')
    return max(int(value), 0)


def parse_flag(text: str, name: str) -> bool:
    word = text.strip().lower()
    if word in ("1", "1.0", "true", "yes"):
        return True
    if word in ("", "0", "0.0", "false", "no", "unspecified"):
        return False
    raise ValueError(f'{name} must be 0 or 1, not "{text.strip()[:40]}".')
