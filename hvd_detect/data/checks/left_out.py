"""Counts what lies in a dataset's folder and is not used."""

import os
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from hvd_detect.data.discovery.image_files import IMAGE_SUFFIXES, UNDECODABLE, files_in, suffix_of
from hvd_detect.data.discovery.sniffing import label_files_in
from hvd_detect.data.discovery.tree import Tree
from hvd_detect.data.example import Split
from hvd_detect.data.formats.layouts import formats_in
from hvd_detect.data.formats.reading import ReadOptions
from hvd_detect.data.problems import Problem


class Used:
    """The files that splits were made from, or that a problem names already."""

    def __init__(self, splits: Sequence[Split]) -> None:
        files = {x for split in splits for x in split.examples.images if isinstance(x, str)}
        self.image_folders = {os.path.dirname(x) for x in files}  # noqa: PTH120
        files.update(x for split in splits for x in split.made_from)
        files.update(x.file for split in splits for x in split.problems)
        self._names: dict[str, set[str]] = {}
        self._real: dict[str, str] = {}
        for file in files:
            folder, _, name = file.rpartition("/")
            self._names.setdefault(self.real(folder), set()).add(name)

    def real(self, folder: str) -> str:
        if folder not in self._real:
            self._real[folder] = "" if "\0" in folder else os.path.realpath(folder)
        return self._real[folder]

    def __call__(self, file: str) -> bool:
        folder, _, name = file.rpartition("/")
        return name in self._names.get(self.real(folder), ())


def left_out(
    paths: Sequence[str], splits: Sequence[Split], formats: Sequence[str], reading: ReadOptions
) -> list[Problem]:
    """Within each path that is a folder, and else beside the images that are used."""
    used, problems, seen = Used(splits), list[Problem](), set[str]()
    for folder in (Path(x).expanduser() for x in paths if Path(x).expanduser().is_dir()):
        tree = Tree(folder.absolute())
        problems += _labels(tree, used, formats, reading)
        kind = "folder left out"
        problems += [Problem("warning", str(x), "", f"{why}.", kind) for x, why in tree.passed_over]
        for inner, names in tree.names.items():
            seen.add(used.real(str(inner)))
            problems += _images(str(inner), names, used)
    for each in sorted({used.real(x) for x in used.image_folders} - seen):
        files = files_in(Path(each), IMAGE_SUFFIXES | UNDECODABLE)
        problems += _images(each, [file.name for file in files], used)
    return problems


def _labels(
    tree: Tree, used: Used, formats: Sequence[str], reading: ReadOptions
) -> Iterator[Problem]:
    files = list(label_files_in(tree, used))
    for _, group in groupby(files, lambda file: (file.parent, file.suffix)):
        first, *rest = group
        text = "looks like labels, but has no image or split, or is in another format."
        text += f" So do {len(rest)} more in its folder." if rest else ""
        yield Problem("warning", str(first), "", text, "file of labels left out", 1 + len(rest))
    if files and (others := [x for x in formats_in(tree.root, reading) if x not in formats]):
        text = (
            f"is read as {formats[0]}, but has labels as {' and '.join(others)} too. To read "
            f"those, set data.format={others[0]}."
        )
        yield Problem("warning", str(tree.root), "", text)


def _images(folder: str, names: Sequence[str], used: Used) -> list[Problem]:
    """One problem for each kind in a folder, however many images it stands for."""
    unused = [x for x in names if not used(f"{folder}/{x}")]
    kinds = {
        "that no annotation names left out": IMAGE_SUFFIXES,
        "of a type that cannot be decoded left out": UNDECODABLE,
    }
    problems = []
    for kind, suffixes in kinds.items():
        if found := [x for x in unused if suffix_of(x) in suffixes]:
            others = f", like {len(found) - 1} more in its folder" if found[1:] else ""
            why = (
                "no annotation names it."
                if suffixes is IMAGE_SUFFIXES
                else "convert it to JPEG or PNG."
            )
            text = f"is left out{others}: {why}"
            problems.append(
                Problem("warning", f"{folder}/{found[0]}", "", text, f"image {kind}", len(found))
            )
    return problems
