"""Users' text files, and the numbers in them."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hvd_detect.data.problems import DataError
from hvd_detect.system.limits import MOST_LINES, MOST_TABLE_BYTES, MOST_TEXT_BYTES

LFS_POINTER = "version https://git-lfs"
PEEK_BYTES = 2**20
_LONGEST_LINE = 10**6
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
_THOUSANDS_OR_DECIMALS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def read_bytes(path: Path, limit: float = MOST_TEXT_BYTES) -> bytes:
    try:
        check_length(path, path.stat().st_size, limit)
        content = path.read_bytes()
    except OSError as error:
        raise DataError(path, "", f"cannot be read: {error.strerror}.") from error
    refuse_lfs_pointer(content, path)
    return content


def start_of(path: Path) -> str:
    """Enough to recognise a format by, in whatever encoding. Its reader tells of any fault."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(PEEK_BYTES).replace(b"\0", b"").decode("utf-8-sig", "ignore")
    return ""


def first_words(text: str) -> list[str]:
    """Of the first line that is not blank."""
    return next(iter(text.lstrip()[: 2**12].splitlines()), "").split()


def refuse_lfs_pointer(start: bytes, path: Path | str) -> None:
    if start.startswith(LFS_POINTER.encode()):
        text = "is a Git LFS pointer, not the file itself. In its repository, run: git lfs pull"
        raise DataError(path, "", text)


def as_unicode(name: str) -> str:
    r"""A file's name may hold bytes that are not UTF-8. This spells them out, as in caf\xe9."""
    return re.sub("[\ud800-\udfff]", lambda found: f"\\x{ord(found[0]) & 0xFF:02x}", name)


def check_length(path: Path | str, length: int, limit: float = MOST_TEXT_BYTES) -> None:
    if length > limit:
        text = f"is above the limit of {limit / 2**20:g} MiB for such a file. Is it the right one?"
        raise DataError(path, "", text)


def as_text(content: bytes, path: Path | str) -> str:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DataError(path, f"line {line}", "is not UTF-8. Save the file as UTF-8.") from error
    if "\0" in text:
        raise DataError(path, "", "holds zero bytes. Save the file as UTF-8 text.")
    return text


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped and numbered."""
    lines = as_text(read_bytes(path), path).splitlines()
    if len(lines) > MOST_LINES:
        text = f"is above the limit of {MOST_LINES:,} lines. Is it the right file?"
        raise DataError(path, "", text)
    return [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]


def lines_of(path: Path) -> Iterator[str]:
    """The lines of a table, which may be too large to hold at once."""
    try:
        check_length(path, path.stat().st_size, MOST_TABLE_BYTES)
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for count, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
                refuse_lfs_pointer(line.encode(errors="replace") if count == 1 else b"", path)
                if "\0" in line or (not line.isascii() and as_unicode(line) != line):
                    raise DataError(path, f"line {count}", "is not UTF-8. Save the file as UTF-8.")
                if len(line) == _LONGEST_LINE:
                    text = "is above the limit of a million characters. Is it the right file?"
                    raise DataError(path, f"line {count}", text)
                yield line
    except OSError as error:
        raise DataError(path, "", f"cannot be read: {error.strerror}.") from error


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def number(text: str, name: str) -> float:
    """A number with a decimal point or comma. Raises ValueError with a sentence about `name`."""
    text = text.strip()
    if _THOUSANDS_OR_DECIMALS.fullmatch(text):
        raise ValueError(
            f'{name} "{text}" may be {text.replace(",", "")} or {text.replace(",", ".")}. '
            "Write it without the comma."
        )
    if _NUMBER.fullmatch(text) and math.isfinite(value := float(text.replace(",", "."))):
        return value
    raise ValueError(f'{name} must be a number such as 12.5, not "{text[:40]}".')


def side(text: str, name: str) -> int:
    """An image's width or height. Zero stands for one that is not given."""
    value = number(text, name) if text.strip() else 0
    if value % 1:
        raise ValueError(f'{name} must be whole pixels, without separators, not "{text.strip()}".')
    return max(int(value), 0)


def flag(text: str, name: str) -> bool:
    word = text.strip().lower()
    if word in ("1", "1.0", "true", "yes"):
        return True
    if word in ("", "0", "0.0", "false", "no", "unspecified"):
        return False
    raise ValueError(f'{name} must be 0 or 1, not "{text.strip()[:40]}".')
