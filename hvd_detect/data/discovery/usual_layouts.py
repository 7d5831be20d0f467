"""Finds annotations where each format usually keeps them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from hvd_detect.data.discovery import record_sets, split_lists
from hvd_detect.data.discovery.image_files import IMAGE_SUFFIXES, files_in, folded
from hvd_detect.data.discovery.sniffing import OTHER_TASKS, has_sign
from hvd_detect.data.discovery.sources import (
    SPLITS,
    Source,
    Sources,
    by_files,
    by_folders,
    by_names,
    undivided,
)
from hvd_detect.data.example import Split
from hvd_detect.data.files.record_files import matching
from hvd_detect.data.files.text_files import start_of
from hvd_detect.data.formats import cvat, exif, makesense, open_images
from hvd_detect.data.formats.coco import KEYPOINT_FILES, read_coco
from hvd_detect.data.formats.index_cache import cached
from hvd_detect.data.formats.reading import ReadOptions
from hvd_detect.data.formats.records import read_records
from hvd_detect.data.formats.table import CORNERS, read_table
from hvd_detect.data.formats.voc import VOC, read_voc, usual_image_folders
from hvd_detect.data.formats.yolo import read_description, read_yolo
from hvd_detect.errors import InputError

# Their images' sizes come from the images, and so say nothing of EXIF.
_WITHOUT_SIZES = ("yolo", "folders", "kitti", "visdrone", "dota", "open_images")
_FEW = 5


def make_source(
    format: str,
    name: str | Path,
    reader: Callable[..., Split],
    reading: ReadOptions,
    *given: object,
) -> Source:
    """`reader` takes what is `given`, and then the `reading`."""
    read: Callable[[], Split] = partial(reader, *given, reading)
    if reading.exif == "auto" and format not in _WITHOUT_SIZES:
        read = partial(exif.with_signs, read)
    return Source(format, str(name), partial(cached, read, repr((format, given, reading))))


class UsualLayouts:
    def __init__(self, reading: ReadOptions, only: str = "auto", by_signs: bool = True) -> None:
        """`by_signs` passes over a file that does not look like its format."""
        self._reading, self._only, self._by_signs = reading, only, by_signs

    def in_file(self, path: Path) -> Sources:
        suffix, sets = path.suffix.lower(), path.absolute().parent.parent
        if suffix in (".yaml", ".yml"):
            return self._yolo_splits(path)
        if suffix == ".xml" and cvat.recognises(path):
            return self._cvat_splits(path)
        if suffix == ".json":
            source = self._source("coco", path, read_coco, path)
        elif suffix in (".csv", ".tsv"):
            source = self._table(path)
        elif suffix == ".xml":
            source = self._source("voc", path, read_voc, path, path.parent, (), ())
        elif (
            suffix == ".txt"
            and sets.name == "ImageSets"
            and self._has_voc(sets.parent / "Annotations")
        ):
            source = self._listed({"train": [path]}, "train")
        elif record_sets.is_record(path.name) or suffix in ("", ".gz"):
            source = self.records(str(path), [str(path.absolute())])
        else:
            return {}
        return {"train": source}

    def in_folder(self, folder: Path) -> Sources:
        """A folder's splits. Of several forms of labels, the first that is found here is used."""
        return (
            self._by_image_sets(folder)
            or by_folders(folder, [self._voc_in, self._coco_in])
            or by_names(self._coco_in(folder))
            or undivided(self._voc_in(folder) or self._coco_in(folder))
            or self._by_yolo(folder)
            or by_folders(folder, [self._records_in, self._tables_in, self._cvat_in])
            or max(map(by_files, (self._records_in(folder), self._tables_in(folder))), key=len)
            or self._by_cvat(folder)
        )

    def remote(self, url: str) -> Sources:
        if record_sets.names_records(url):
            return {"train": self.records(url, record_sets.files_of(url))}
        return by_files(self._record_sets(matching(f"{url.rstrip('/')}/*")))

    def records(self, name: str, files: list[str]) -> Source:
        label_map = self._reading.label_map or record_sets.label_map_near(files[0])
        return self._source("tfrecord", name, read_records, name, files, label_map)

    def _source(
        self, format: str, name: str | Path, reader: Callable[..., Split], *given: object
    ) -> Source:
        return make_source(format, name, reader, self._reading, *given)

    def _wants(self, format: str) -> bool:
        return self._only in ("auto", format)

    def _by_image_sets(self, folder: Path) -> Sources:
        lists = split_lists.lists_in(main := folder / "ImageSets" / "Main")
        if not lists:
            lists = split_lists.lists_by_class(main)
        if not (
            lists
            and self._wants("voc")
            and (not self._by_signs or self._has_voc(folder / "Annotations"))
        ):
            return {}
        return {split: self._listed(lists, split) for split in lists}

    def _listed(self, lists: split_lists.Lists, split: str) -> Source:
        files, without = lists[split], split_lists.overlapping(lists, split)
        folder = files[0].absolute().parents[2] / "Annotations"
        name = files[0] if len(files) == 1 else files[0].with_name(f"*_{split}.txt")
        return self._source("voc", name, read_voc, name, folder, files, without)

    def _voc_in(self, folder: Path) -> list[Source]:
        places = (folder, folder / "Annotations", folder / "annotations") * self._wants("voc")
        found = next(filter(self._has_voc, places), None)
        return [self._source("voc", folder, read_voc, folder, found, (), ())] if found else []

    def _has_voc(self, folder: Path) -> bool:
        """Whether it has XML files whose images lie in the usual folders."""
        files = files_in(folder, {".xml"})
        if not (files and self._by_signs):
            return bool(files)
        images = (
            x for place in usual_image_folders(folder) for x in files_in(place, IMAGE_SUFFIXES)
        )
        stems = {folded(image.stem) for image in images}
        paired = [file for file in files if folded(file.stem) in stems]
        return any(VOC.recognises(file, start_of(file)) for file in paired[:_FEW])

    def _by_yolo(self, folder: Path) -> Sources:
        files = self._files(folder, ".yaml", ".yml") if self._wants("yolo") else []
        usual = [file for file in files if file.stem.lower() in ("data", "dataset")]
        candidates = usual or files * self._by_signs
        if len(candidates) > 1:
            raise InputError(f"{candidates[0]} and {candidates[1]} both describe a set. Name one.")
        return self._yolo_splits(candidates[0]) if candidates else {}

    def _yolo_splits(self, file: Path) -> Sources:
        # Roboflow describes its oriented boxes so too.
        if any(file.parent.glob("*/labelTxt")) and not any(file.parent.glob("*/labels")):
            return {}
        description = read_description(file)
        names = [name for name in SPLITS if name in description.splits]
        return {name: self._source("yolo", file, read_yolo, description, name) for name in names}

    def _coco_in(self, folder: Path) -> list[Source]:
        places = (folder / "annotations", folder) * self._wants("coco")
        files = next(filter(None, (self._files(place, ".json") for place in places)), [])
        usual = [x for x in files if not x.name.startswith(OTHER_TASKS)]
        of_people = [x for x in files if x.name.startswith(KEYPOINT_FILES)]
        chosen = (of_people or usual) if self._reading.keypoints else (usual or of_people)
        return [self.in_file(x)["train"] for x in chosen]

    def _tables_in(self, folder: Path) -> list[Source]:
        places = [*_usual_places(folder), folder / "labels"]
        found = ([self._table(x) for x in self._files(place, ".csv", ".tsv")] for place in places)
        return next(
            filter(None, ([x for x in each if self._wants(x.format)] for each in found)), []
        )

    def _table(self, file: Path) -> Source:
        if open_images.recognises(file):
            root = open_images.root_of(file)
            return self._source("open_images", file, open_images.read_open_images, file, root)
        if makesense.recognises(file):
            return self._source("makesense", file, read_table, file, makesense.COLUMNS)
        return self._source("csv", file, read_table, file, CORNERS)

    def _cvat_files(self, folder: Path) -> list[Path]:
        places = _usual_places(folder) * self._wants("cvat")
        return [
            x for place in places for x in files_in(place, {".xml"})[:_FEW] if cvat.recognises(x)
        ]

    def _cvat_in(self, folder: Path) -> list[Source]:
        return [self._source("cvat", x, cvat.read_cvat, x, None) for x in self._cvat_files(folder)]

    def _by_cvat(self, folder: Path) -> Sources:
        files = self._cvat_files(folder)
        return self._cvat_splits(files[0]) if len(files) == 1 else by_files(self._cvat_in(folder))

    def _cvat_splits(self, file: Path) -> Sources:
        splits = cvat.splits_in(file)
        parts = {split: split for split in splits} if len(splits) > 1 else {"train": None}
        return {x: self._source("cvat", file, cvat.read_cvat, file, y) for x, y in parts.items()}

    def _records_in(self, folder: Path) -> list[Source]:
        places = _usual_places(folder) * self._wants("tfrecord")
        listings = (sorted(map(str, place.absolute().glob("*"))) for place in places)
        return next(filter(None, map(self._record_sets, listings)), [])

    def _record_sets(self, files: list[str]) -> list[Source]:
        sets = record_sets.sets_among(files)
        for shards in sets.values():
            record_sets.require_all_shards(shards)
        return [self.records(name, shards) for name, shards in sets.items()]

    def _files(self, folder: Path, *suffixes: str) -> list[Path]:
        return [file for file in files_in(folder, suffixes) if not self._by_signs or has_sign(file)]


def _usual_places(folder: Path) -> list[Path]:
    return [folder, folder / "annotations", folder / "data"]
