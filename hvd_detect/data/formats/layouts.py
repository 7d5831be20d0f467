"""Finds the splits of a dataset, and their format, from its path alone."""

import os
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import get_args

from hvd_detect.config.schema import DataConfig, DataFormat
from hvd_detect.data.discovery import record_sets
from hvd_detect.data.discovery.loose_layouts import FORMATS, LooseLayout
from hvd_detect.data.discovery.sniffing import label_files_in
from hvd_detect.data.discovery.sources import (
    SPLITS,
    Source,
    Sources,
    by_folders,
    by_words,
    noting,
    split_named,
    split_of_path,
    undivided,
)
from hvd_detect.data.discovery.split_lists import Lists, darknet_lists, darknet_settings
from hvd_detect.data.discovery.tree import Tree
from hvd_detect.data.discovery.usual_layouts import UsualLayouts, make_source
from hvd_detect.data.files.text_files import refuse_lfs_pointer, start_of
from hvd_detect.data.formats import exif
from hvd_detect.data.formats.class_folders import class_folders, read_class_folders
from hvd_detect.data.formats.reading import USUAL, ReadOptions
from hvd_detect.data.formats.shapes import generate_shapes
from hvd_detect.data.problems import DataError, Problem
from hvd_detect.errors import InputError, suggestion

SHAPES = "shapes"

_DEEPEST = 4  # folders below the one that is named
_WHOLE_SETS = {".json", ".csv", ".tsv", ".yaml", ".yml", ".xml"}


def sources_of(config: DataConfig) -> Sources:
    assert config.path is not None
    sources = find_splits(config.path, reading := ReadOptions.of(config))
    require_format(reading, [sources], config.path)
    if not config.val:
        return sources
    sources |= {"val": scored_source(config.val, reading)}
    return _with_exif_decided(sources)


def scored_source(path: str, reading: ReadOptions = USUAL) -> Source:
    """The `val` split of a dataset, or else its `test` split, or else all of it."""
    sources = find_splits(path, reading, to_train=False)
    return next(sources[name] for name in ("val", "test", "train") if name in sources)


def find_splits(data: str, reading: ReadOptions = USUAL, to_train: bool = True) -> Sources:
    """Each of `train`, `val` and `test` that is there. Undivided data is `train`."""
    if data == SHAPES:
        generate = partial(generate_shapes, keypoints=reading.keypoints)
        return {name: Source(SHAPES, name, partial(generate, name)) for name in SPLITS[:2]}
    path, usual = Path(os.path.expanduser(data)), UsualLayouts(reading)  # noqa: PTH111
    if "," in data and not path.exists() and all(map(record_sets.names_records, data.split(","))):
        files = [file for part in data.split(",") for file in record_sets.files_of(part)]
        sources = {"train": usual.records(data, files)}
    elif "://" in data:
        sources = usual.remote(data)
    elif path.is_dir():
        # Of several datasets, not all need to have the format that is asked for.
        search = _Search(path, reading, to_train)
        sources = search.find(reading.format) or search.find("auto") or search.refuse()
    elif path.exists():
        sources = usual.in_file(path) or _by_list(path, reading)
    elif record_sets.is_pattern(data):
        sources = {"train": usual.records(str(path), record_sets.files_of(str(path.absolute())))}
    else:
        beside = [str(other) for other in path.parent.glob("*")]
        raise InputError(f"{path} does not exist.{suggestion(str(path), beside)}")
    if not sources:
        raise InputError(
            f"{data}: no annotations found. Give a dataset's folder or annotation file, in a "
            "format of docs/formats.md; for a classifier, a folder for each class."
        )
    return _with_exif_decided(sources)


def _with_exif_decided(sources: Sources) -> Sources:
    return dict(zip(sources, exif.decided_together(list(sources.values())), strict=True))


def require_format(reading: ReadOptions, sets: list[Sources], name: str) -> None:
    found = sorted({source.format for sources in sets for source in sources.values()})
    if reading.format not in ("auto", *found):
        raise InputError(
            f"{name} has no labels of data.format={reading.format}, but as {' and '.join(found)}. "
            "Leave that setting out."
        )


def formats_in(folder: Path, reading: ReadOptions) -> list[str]:
    """Each format in which the folder has labels for boxes."""
    search, found = _Search(folder, reading._replace(wants_classes=False), False), []
    for format in (x for x in get_args(DataFormat) if x not in ("auto", "folders")):
        with suppress(InputError):
            found += [format] if search.labelled(format) else []
    return found


class _Search:
    """Looks for labels in the usual places, then further down, and last for a folder per class."""

    def __init__(self, folder: Path, reading: ReadOptions, to_train: bool) -> None:
        self._folder, self._reading, self._to_train = folder, reading, to_train

    @cached_property
    def _tree(self) -> Tree:
        return Tree(self._folder.absolute())

    def find(self, format: str) -> Sources:
        if format == "folders":
            return self._class_folders()
        if (sources := self.labelled(format)) or format != "auto":
            return sources
        if classes := self._class_folders():
            return {} if any(label_files_in(self._tree)) else classes
        # A faulty file lacks its sign too. If nothing else is there, its reader says what is wrong.
        return UsualLayouts(self._reading, by_signs=False).in_folder(self._folder)

    def refuse(self) -> Sources:
        """Raises if the folder has what looks like labels."""
        if file := next(label_files_in(self._tree), None):
            refuse_lfs_pointer(start_of(file).encode(), file)
            hint = " For a classifier's folders, set data.format=folders."
            raise InputError(
                f"{file} looks like labels, but in no format that is known. Export them as COCO, "
                "Pascal VOC or YOLO (docs/formats.md)." + (hint if self._class_folders() else "")
            )
        return {}

    def labelled(self, format: str) -> Sources:
        usual = UsualLayouts(self._reading, only=format)
        sources = usual.in_folder(self._folder)
        if "train" in sources and not _named_split(sources):
            return sources
        if self._reading.wants_classes and not sources and format == "auto":
            classes = self._class_folders(fewest=2)
            if "train" in classes:
                return classes
        if not sources or self._to_train:
            further = self._further_down(usual, format)
            if further and not (sources and _named_split(further)):
                sources = further
        return self._as_named(sources)

    def _as_named(self, sources: Sources) -> Sources:
        """A lone test.record is for training only if nothing else might be."""
        if not (self._to_train and (split := _named_split(sources))):
            return sources
        source, folders = sources["train"], self._tree.names.items()
        for folder in (x for x, names in folders if names):
            if split_of_path(folder, self._tree.root) == "train":
                raise InputError(
                    f"{source.name} is a {split} split, and the labels of {folder} are not found. "
                    "Name the training data with --data, and this file with --val."
                )
        text = f"is used for training, though it is named as a {split} split: there is no other."
        return {"train": noting(source, [Problem("warning", source.name, "", text)])}

    def _further_down(self, usual: UsualLayouts, format: str) -> Sources:
        loose = LooseLayout(self._tree, [x for x in FORMATS if format in ("auto", x.name)])
        below = self._described_below(usual, set(loose.labels))
        homes = {label.parent for label in loose.labels}
        if homes and not any(home.is_relative_to(x) for x in below for home in homes):
            return _sources_of(loose, self._reading)
        if len(below) < 2:
            return next(iter(below.values()), {})
        splits = [split_of_path(x, self._tree.root) for x in below]
        if all(splits) and all(len(each) == 1 for each in below.values()):
            lone = (source for each in below.values() for source in each.values())
            return by_words(list(zip(splits, lone, strict=True)))
        first, second, *_ = below
        raise InputError(
            f"{first} and {second} each hold a dataset. Name one, or each with a --data of its own."
        )

    def _described_below(self, usual: UsualLayouts, labels: set[Path]) -> dict[Path, Sources]:
        """The topmost folders with a file that describes a whole set, or with VOC's lists."""
        root, found = self._tree.root, dict[Path, Sources]()
        homes = {x.parent for x in self._tree.files(_WHOLE_SETS) if x not in labels}
        for folder, names in self._tree.names.items():
            if folder.name == "ImageSets" or any(map(record_sets.is_record, names)):
                homes.add(folder)
        for folder in sorted({x for home in homes for x in (home, *home.parents)}):
            depth = len(folder.parts) - len(root.parts)
            is_new = 0 < depth <= _DEEPEST and found.keys().isdisjoint(folder.parents)
            if is_new and (sources := _described_in(folder, usual)):
                is_loose = next(iter(sources.values())).format == "voc"
                if not is_loose or (folder / "ImageSets").is_dir():
                    found[folder] = sources
        return found

    def _class_folders(self, fewest: int = 1) -> Sources:
        """`fewest` is the least number of classes in a training split."""

        def classes_in(folder: Path) -> list[Source]:
            least = fewest if split_named(folder.name) == "train" else 1
            if folder == self._folder:
                least = 2
            source = make_source("folders", folder, read_class_folders, self._reading, folder)
            return [source] if len(class_folders(folder)) >= least else []

        return by_folders(self._folder, [classes_in]) or undivided(classes_in(self._folder))


def _described_in(folder: Path, usual: UsualLayouts) -> Sources:
    # Further down, a faulty file may be anything. If it looks like labels, that is told later.
    with suppress(DataError):
        return usual.in_folder(folder)
    return {}


def _named_split(sources: Sources) -> str:
    """`val` or `test`, if all that was found is one file that is named so."""
    source = sources.get("train")
    if len(sources) != 1 or source is None or Path(source.name).is_dir():
        return ""
    return split_named(Path(source.name).stem).removeprefix("train")


def _by_list(file: Path, reading: ReadOptions) -> Sources:
    """The images of a list such as train.txt, or of the lists in Darknet's obj.data."""
    if file.suffix.lower() not in (".txt", ".data", ".names"):
        return {}
    root = file.absolute().parent
    root = next((x.parent for x in (root, root.parent) if x.name == "ImageSets"), root)
    loose = LooseLayout(Tree(root), [x for x in FORMATS if reading.format in ("auto", x.name)])
    if file.suffix.lower() == ".txt":
        return _sources_of(loose, reading, {"train": [file]})
    names = darknet_settings(file).get("names") if file.suffix.lower() == ".data" else file
    reading = reading._replace(label_map=reading.label_map or (str(names) if names else None))
    return _sources_of(loose, reading, darknet_lists(file))


def _sources_of(loose: LooseLayout, reading: ReadOptions, lists: Lists | None = None) -> Sources:
    if not (format := loose.format):
        return {}
    return {
        split: make_source(format.name, files.root, format.read, reading, files)
        for split, files in loose.splits(lists).items()
    }
