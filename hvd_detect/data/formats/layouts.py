"""Finds the splits of a dataset, and their format, from its path alone."""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from hvd_detect.config.schema import DataConfig
from hvd_detect.data.example import Split
from hvd_detect.data.formats import record_sets
from hvd_detect.data.formats.class_folders import class_folders, read_class_folders
from hvd_detect.data.formats.coco import read_coco
from hvd_detect.data.formats.image_files import files_in
from hvd_detect.data.formats.index_cache import cached
from hvd_detect.data.formats.records import read_records
from hvd_detect.data.formats.shapes import generate_shapes
from hvd_detect.data.formats.sources import (
    SPLITS,
    Source,
    Sources,
    by_files,
    by_folders,
    by_names,
    split_named,
    undivided,
)
from hvd_detect.data.formats.table import read_table
from hvd_detect.data.formats.voc import read_voc
from hvd_detect.data.formats.yolo import read_yolo
from hvd_detect.data.formats.yolo_description import read_description
from hvd_detect.data.record_files import matching
from hvd_detect.errors import InputError, suggestion

SHAPES = "shapes"

# Files of the official COCO download that hold no boxes.
_OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_", "panoptic_", "stuff_")
# What tells annotations from other files with their suffix.
_SIGNS = {".json": rb'"annotations"', ".csv": rb"x.?min", ".tsv": rb"x.?min"}
_SIGNS |= dict.fromkeys((".yaml", ".yml"), rb"names\s*:")
_PEEK_BYTES = 2**20


def sources_of(config: DataConfig) -> dict[str, Source]:
    assert config.path is not None
    sources = find_splits(config.path, config.label_map)
    return sources | {"val": scored_source(config.val, config.label_map)} if config.val else sources


def scored_source(path: str, label_map: str | None = None) -> Source:
    """The `val` split of a dataset, or else its `test` split, or else all of it."""
    sources = find_splits(path, label_map)
    return next(sources[name] for name in ("val", "test", "train") if name in sources)


def find_splits(data: str, label_map: str | None = None) -> Sources:
    """Each of `train`, `val` and `test` that is there. Undivided data is `train`."""
    if data == SHAPES:
        return {name: Source(SHAPES, name, partial(generate_shapes, name)) for name in SPLITS[:2]}
    path, layouts = Path(os.path.expanduser(data)), _Layouts(label_map)  # noqa: PTH111
    if "," in data and not path.exists() and all(map(record_sets.names_records, data.split(","))):
        files = [file for part in data.split(",") for file in record_sets.files_of(part)]
        sources = {"train": layouts.records(data, files)}
    elif "://" in data:
        sources = layouts.remote(data)
    elif path.is_dir():
        # A faulty file lacks its sign too. If nothing else is there, its reader says what is wrong.
        sources = layouts.in_folder(path) or _Layouts(label_map, by_signs=False).in_folder(path)
        sources = sources or by_folders(path, [_classes_in]) or undivided(_classes_in(path, 2))
    elif path.exists():
        sources = layouts.in_file(path)
    elif record_sets.is_pattern(data):
        sources = {"train": layouts.records(str(path), record_sets.files_of(str(path.absolute())))}
    else:
        beside = [str(other) for other in path.parent.glob("*")]
        raise InputError(f"{path} does not exist.{suggestion(str(path), beside)}")
    if not sources:
        raise InputError(
            f"{data}: no annotations found. Give COCO's .json, Pascal VOC's .xml, a .csv, YOLO's "
            "data.yaml or TFRecords, or a folder that holds them; for a classifier, a folder for "
            "each class (docs/formats.md)."
        )
    return sources


def _source(format: str, name: str | Path, reader: Callable[..., Split], *given: object) -> Source:
    return Source(
        format, str(name), partial(cached, partial(reader, *given), repr((format, given)))
    )


class _Layouts:
    def __init__(self, label_map: str | None, by_signs: bool = True) -> None:
        self._label_map, self._by_signs = label_map, by_signs

    def in_file(self, path: Path) -> Sources:
        suffix = path.suffix.lower()
        if suffix in (".yaml", ".yml"):
            return _yolo_splits(path)
        if suffix == ".json":
            source = _source("coco", path, read_coco, path)
        elif suffix in (".csv", ".tsv"):
            source = _source("csv", path, read_table, path)
        elif suffix == ".xml":
            source = _source("voc", path, read_voc, path, path.parent)
        elif suffix == ".txt" and path.absolute().parent.parent.name == "ImageSets":
            source = _source(
                "voc", path, read_voc, path, path.absolute().parents[2] / "Annotations"
            )
        elif record_sets.is_record(path.name) or suffix in ("", ".gz"):
            source = self.records(str(path), [str(path.absolute())])
        else:
            return {}
        return {"train": source}

    def in_folder(self, folder: Path) -> Sources:
        """A folder's splits. Of several forms of labels, the first that is found here is used."""
        return (
            self._by_image_sets(folder)
            or by_folders(folder, [_voc_in, self._coco_in])
            or by_names(self._coco_in(folder))
            or undivided(_voc_in(folder) or self._coco_in(folder))
            or self._by_yolo(folder)
            or by_folders(folder, [self._records_in, self._tables_in])
            or max(map(by_files, (self._records_in(folder), self._tables_in(folder))), key=len)
        )

    def remote(self, url: str) -> Sources:
        if record_sets.names_records(url):
            return {"train": self.records(url, record_sets.files_of(url))}
        return by_files(self._record_sets(matching(f"{url.rstrip('/')}/*")))

    def records(self, name: str, files: list[str]) -> Source:
        label_map = self._label_map or record_sets.label_map_near(files[0])
        return _source("tfrecord", name, read_records, name, files, label_map)

    def _by_image_sets(self, folder: Path) -> Sources:
        files = files_in(folder / "ImageSets" / "Main", {".txt"})
        # Not the lists for single classes, such as cat_train.txt.
        lists = {split_named(x.stem) or x.stem.lower(): x for x in files[::-1] if x.stem.isalpha()}
        if "train" not in lists and "trainval" in lists:
            lists = lists | {"train": lists["trainval"]}
            lists.pop("val", None)  # it lies within trainval
        return {name: self.in_file(lists[name])["train"] for name in SPLITS if name in lists}

    def _by_yolo(self, folder: Path) -> Sources:
        files = self._files(folder, ".yaml", ".yml")
        usual = [file for file in files if file.stem.lower() in ("data", "dataset")]
        candidates = usual or files * self._by_signs
        if len(candidates) > 1:
            raise InputError(f"{candidates[0]} and {candidates[1]} both describe a set. Name one.")
        return _yolo_splits(candidates[0]) if candidates else {}

    def _coco_in(self, folder: Path) -> list[Source]:
        files = self._files(folder / "annotations", ".json") or self._files(folder, ".json")
        return [self.in_file(x)["train"] for x in files if not x.name.startswith(_OTHER_TASKS)]

    def _tables_in(self, folder: Path) -> list[Source]:
        found = (self._files(place, ".csv", ".tsv") for place in _usual_places(folder))
        return [self.in_file(file)["train"] for file in next(filter(None, found), [])]

    def _records_in(self, folder: Path) -> list[Source]:
        listings = (sorted(map(str, place.absolute().glob("*"))) for place in _usual_places(folder))
        return next(filter(None, map(self._record_sets, listings)), [])

    def _record_sets(self, files: list[str]) -> list[Source]:
        sets = record_sets.sets_among(files)
        for shards in sets.values():
            record_sets.require_all_shards(shards)
        return [self.records(name, shards) for name, shards in sets.items()]

    def _files(self, folder: Path, *suffixes: str) -> list[Path]:
        return [
            file for file in files_in(folder, suffixes) if not self._by_signs or _has_sign(file)
        ]


def _has_sign(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        start = stream.read(_PEEK_BYTES)
    sign = _SIGNS[file.suffix.lower()]
    if file.suffix.lower() == ".json" and len(start) == _PEEK_BYTES:
        sign = rb'"(annotations|images|categories)"'
    return bool(re.search(sign, start.replace(b"\0", b""), re.I))


def _usual_places(folder: Path) -> list[Path]:
    return [folder, folder / "annotations", folder / "data"]


def _voc_in(folder: Path) -> list[Source]:
    places = (folder, folder / "Annotations", folder / "annotations")
    found = [place for place in places if files_in(place, {".xml"})]
    return [_source("voc", folder, read_voc, folder, place) for place in found[:1]]


def _classes_in(folder: Path, fewest: int = 1) -> list[Source]:
    found = len(class_folders(folder)) >= fewest
    return [_source("folders", folder, read_class_folders, folder)] if found else []


def _yolo_splits(file: Path) -> Sources:
    description = read_description(file)
    names = [name for name in SPLITS if name in description.splits]
    return {name: _source("yolo", file, read_yolo, description, name) for name in names}
