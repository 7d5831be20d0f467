"""Reads users' CSV files, row by row."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Protocol

from hvd_detect.data.files.text_files import stream_lines
from hvd_detect.data.problems import DataError

Row = dict[str, str]

_LINES_SEARCHED_FOR_HEADER = 20


class Columns(NamedTuple):
    """The columns of a kind of table.

    `needed` and `optional` map each key of a `Row` to the names that its column may have, in lower
    case and as one word.
    """

    needed: Mapping[str, tuple[str, ...]]
    optional: Mapping[str, tuple[str, ...]]
    example_header: str
    # A first line that matches this is a row, whose columns are those of the example.
    row_without_header: re.Pattern[str] | None = None

    def positions_in(self, header: list[str]) -> dict[str, int]:
        """Returns the position of each column that the header has, by key."""
        words = _as_words(header)
        positions: dict[str, int] = {}
        for key, names in {**self.needed, **self.optional}.items():
            for name in names:
                if name in words:
                    positions.setdefault(key, words.index(name))
        return positions


class ErrorLog(Protocol):
    """Collects the errors of single rows, so that the reading can go on."""

    def note(self, error: DataError) -> None: ...

    def until_hopeless(self, entries: Iterable[list[str]], file: Path) -> Iterator[list[str]]:
        """Yields the entries, until so many have errors that reading on is pointless."""
        ...


class _Header(NamedTuple):
    line: int  # the rows begin after this line
    delimiter: str
    cells: list[str]


def read_rows(path: Path, columns: Columns, errors: ErrorLog) -> Iterator[tuple[int, Row]]:
    """Yields each row with the number of its line."""
    header = _find_header(path, columns)
    positions = columns.positions_in(header.cells)
    names = _as_words(header.cells)
    for position in positions.values():
        if names.count(names[position]) > 1:
            text = f'two columns are named "{names[position]}". Keep one.'
            raise DataError(path, f"line {header.line}", text)
    reader = csv.reader(
        islice(stream_lines(path), header.line, None),
        delimiter=header.delimiter,
        skipinitialspace=header.delimiter != "\t",
        strict=True,
    )
    try:
        for written in errors.until_hopeless(reader, path):
            line = header.line + reader.line_num
            cells = [cell.strip() for cell in written]
            if not any(cells) or _repeats_header(cells, names):
                continue
            surplus_cells = cells[len(names) :]
            if any(surplus_cells):
                fix = f'Quote any that holds a "{header.delimiter}".'
                text = f"has more cells than the header. {fix}"
                errors.note(DataError(path, f"line {line}", text))
                continue
            cells += [""] * (len(names) - len(cells))
            yield line, {key: cells[position] for key, position in positions.items()}
    except csv.Error as error:
        text = f"cannot be read as CSV: {error}. Check its quotes."
        raise DataError(path, f"line {header.line + reader.line_num}", text) from error


def _repeats_header(cells: list[str], names: list[str]) -> bool:
    """Files that were joined repeat the header. The first cell is a quick test for most rows."""
    return _as_words(cells[:1]) == names[:1] and _as_words(cells) == names


def _find_header(path: Path, columns: Columns) -> _Header:
    """Finds the header and its delimiter. A title may lie above it."""
    fewest_lacking = list(columns.needed)
    for line, text in enumerate(islice(stream_lines(path), _LINES_SEARCHED_FOR_HEADER), 1):
        if columns.row_without_header and (row := columns.row_without_header.match(text)):
            return _Header(line - 1, row["delimiter"], columns.example_header.split(","))
        for delimiter in ",;\t|":
            cells = next(csv.reader([text[:10_000]], delimiter=delimiter), [])
            found = columns.positions_in(cells)
            lacking = [key for key in columns.needed if key not in found]
            if not lacking:
                return _Header(line, delimiter, cells)
            fewest_lacking = min(fewest_lacking, lacking, key=len)
    names = ", ".join(columns.needed[key][0] for key in fewest_lacking)
    text = f"has no column named {names}. Its header must be like: {columns.example_header}"
    raise DataError(path, "", text)


def _as_words(cells: list[str]) -> list[str]:
    """Makes one word of each column's name, so that `X Min (px)` becomes `xmin`."""
    return [re.sub(r"\(px\)|[\W_]", "", cell.lower()) for cell in cells]
