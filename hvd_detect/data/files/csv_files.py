"""Reads users' CSV files, row by row."""

import csv
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from hvd_detect.data.files.text_files import lines_of
from hvd_detect.data.formats.builder import SplitBuilder
from hvd_detect.data.problems import DataError

Row = dict[str, str]

_HEADER_WITHIN = 20  # lines


class Columns(NamedTuple):
    """Each key with the names that its column may have, in lower case and as one word."""

    needed: Mapping[str, tuple[str, ...]]
    optional: Mapping[str, tuple[str, ...]]
    example: str  # a header
    # A first line like this is a row, in the order of the example.
    without_header: re.Pattern[str] | None = None

    def find(self, header: list[str]) -> dict[str, int]:
        words, found = _words(header), dict[str, int]()
        for key, names in {**self.needed, **self.optional}.items():
            for name in (x for x in names if x in words):
                found.setdefault(key, words.index(name))
        return found


def read_rows(path: Path, columns: Columns, builder: SplitBuilder) -> Iterator[tuple[int, Row]]:
    """Each row with its line's number."""
    above, delimiter, header = _find_header(path, columns)
    places, words = columns.find(header), _words(header)
    for place in places.values():
        if words.count(name := words[place]) > 1:
            raise DataError(path, f"line {above}", f'two columns are named "{name}". Keep one.')
    lines = islice(lines_of(path), above, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True)
    try:
        for cells in builder.until_hopeless(reader, path):
            line, cells = above + reader.line_num, [cell.strip() for cell in cells]
            if not any(cells) or _is_header(cells, words):
                continue
            if any(cells[len(header) :]):
                text = f'has more cells than the header. Quote any that holds a "{delimiter}".'
                builder.note(DataError(path, f"line {line}", text))
                continue
            cells += [""] * (len(header) - len(cells))
            yield line, {key: cells[place] for key, place in places.items()}
    except csv.Error as error:
        text = f"cannot be read as CSV: {error}. Check its quotes."
        raise DataError(path, f"line {above + reader.line_num}", text) from error


def _is_header(cells: list[str], words: list[str]) -> bool:
    """Files that were joined repeat it."""
    return _words(cells[:1]) == words[:1] and _words(cells) == words


def _find_header(path: Path, columns: Columns) -> tuple[int, str, list[str]]:
    """The header's line number, the separator and its cells. A title may lie above it."""
    lacking = list(columns.needed)
    for line, text in enumerate(islice(lines_of(path), _HEADER_WITHIN), 1):
        if columns.without_header and (row := columns.without_header.match(text)):
            return line - 1, row["delimiter"], columns.example.split(",")
        for delimiter in ",;\t|":
            cells = next(csv.reader([text[:10_000]], delimiter=delimiter), [])
            found = columns.find(cells)
            lacking = min(lacking, [key for key in columns.needed if key not in found], key=len)
            if not lacking:
                return line, delimiter, cells
    names = ", ".join(columns.needed[key][0] for key in lacking)
    text = f"has no column named {names}. Its header must be like: {columns.example}"
    raise DataError(path, "", text)


def _words(cells: list[str]) -> list[str]:
    """ "X Min (px)" is xmin."""
    return [re.sub(r"\(px\)|[\W_]", "", cell.lower()) for cell in cells]
