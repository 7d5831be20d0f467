"""Asks the formats for the annotations that lie where each usually keeps them."""

import re
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from hvd_detect.data.discovery.image_files import files_in
from hvd_detect.data.discovery.sources import Source, Sources, by_files, by_folders
from hvd_detect.data.files.text_files import start_of
from hvd_detect.data.formats.contract import (
    FindOptions,
    Format,
    Table,
    UsualPlaces,
    annotation_folders,
)

_TABLE_SUFFIXES = (".csv", ".tsv")
_XMIN_COLUMN = re.compile(r"x.?min", re.I)


class UsualSearch:
    """A search of the usual places. Where several formats are there, the earlier one wins."""

    def __init__(self, formats: Sequence[Format], options: FindOptions, only: str = "auto") -> None:
        """`only` names the one format to look for, as data.format does."""
        self._options = options
        self._finders: list[UsualPlaces] = []
        tables = _Tables(formats, only).finder
        for format in formats:
            if only not in ("auto", format.name):
                continue
            if isinstance(format.find, UsualPlaces):
                self._finders.append(format.find)
            elif isinstance(format.find, Table) and tables not in self._finders:
                self._finders.append(tables)

    def in_file(self, file: Path) -> Sources:
        for finder in self._finders:
            if sources := finder.in_file(file, self._options):
                return sources
        return {}

    def in_folder(self, folder: Path) -> Sources:
        preferred = [finder for finder in self._finders if finder.is_preferred]
        others = [finder for finder in self._finders if not finder.is_preferred]
        return self._ask(preferred, folder) or self._ask(others, folder)

    def _ask(self, finders: list[UsualPlaces], folder: Path) -> Sources:
        """Tries each way to lay out a dataset, beginning with the one that says most."""
        options = self._options

        @cache
        def found_by(finder: UsualPlaces, place: Path) -> list[Source]:
            return finder.in_folder(place, options)

        # 1. Files that declare the splits.
        for finder in finders:
            if sources := finder.declared(folder, options):
                return sources

        # 2. A folder for each split. Their formats may differ.
        if sources := by_folders(folder, [partial(found_by, finder) for finder in finders]):
            return sources

        # 3. A file for each split. The format that has the most splits wins.
        candidates = [
            finder.by_file_names(found_by(finder, folder))
            for finder in finders
            if finder.by_file_names
        ]
        if any(candidates):
            return max(candidates, key=len)

        # 4. Any annotations. A lone file is read as if the user had named it.
        for finder in finders:
            found = found_by(finder, folder)
            if len(found) == 1 and Path(found[0].name).is_file():
                return finder.in_file(Path(found[0].name), options)
            if found:
                return by_files(found)
        return {}


class _Tables:
    """Finds the tables of all formats in one search, since the splits of one set may mix them."""

    def __init__(self, formats: Sequence[Format], only: str) -> None:
        self._formats = {each.find: each for each in formats if isinstance(each.find, Table)}
        self._only = only
        self.finder = UsualPlaces(self._in_file, self._in_folder, by_file_names=by_files)

    def _in_file(self, file: Path, options: FindOptions) -> Sources:
        if file.suffix.lower() not in _TABLE_SUFFIXES:
            return {}
        return {"train": self._source(file, options)}

    def _in_folder(self, folder: Path, options: FindOptions) -> list[Source]:
        for place in (*annotation_folders(folder), folder / "labels"):
            files = files_in(place, _TABLE_SUFFIXES)
            if options.checks_content:
                files = [file for file in files if self._holds_boxes(file)]
            sources = [self._source(file, options) for file in files]
            if wanted := [source for source in sources if self._only in ("auto", source.format)]:
                return wanted
        return []

    def _holds_boxes(self, file: Path) -> bool:
        if _XMIN_COLUMN.search(start_of(file)):
            return True
        return any(table.is_table_of_boxes(file) for table in self._formats)

    def _source(self, file: Path, options: FindOptions) -> Source:
        format = next(format for table, format in self._formats.items() if table.recognises(file))
        return format.source(file, file, options.reading)
