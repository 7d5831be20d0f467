"""Finds the splits of a dataset from its path alone."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from hvd_detect.data.coco import read_coco
from hvd_detect.data.example import Split
from hvd_detect.data.images import files_in
from hvd_detect.data.shapes import generate_shapes
from hvd_detect.data.voc import listed_files, read_voc
from hvd_detect.errors import InputError, suggestion

SHAPES = "shapes"
Readers = dict[str, Callable[[], Split]]

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# Files of the official COCO download that hold no boxes.
_OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_", "panoptic_", "stuff_")


def find_splits(data: str) -> Readers:
    """A reader for each of `train`, `val` and `test` that is there. Undivided data is `train`."""
    if data == SHAPES:
        return {split: partial(generate_shapes, split) for split in ("train", "val")}
    path = Path(data).expanduser()
    if not path.exists():
        beside = [str(other) for other in path.parent.glob("*")]
        raise InputError(f"{path} does not exist.{suggestion(str(path), beside)}")
    readers = _in_folder(path) if path.is_dir() else _in_file(path)
    if not readers:
        raise InputError(
            f"{path}: no annotations found. Give a COCO .json file, a Pascal VOC folder, or a "
            "folder with train and val in one of those forms (docs/data.md)."
        )
    return readers


def _in_file(path: Path) -> Readers:
    suffix = path.suffix.lower()
    if suffix == ".json":
        return {"train": partial(read_coco, path)}
    if suffix == ".xml":
        return {"train": partial(read_voc, [path], path)}
    if suffix == ".txt" and path.absolute().parent.parent.name == "ImageSets":
        return {"train": partial(_read_image_set, path)}
    return {}


def _in_folder(folder: Path) -> Readers:
    image_sets = {file.stem: file for file in files_in(folder / "ImageSets" / "Main", {".txt"})}
    if "train" not in image_sets and "trainval" in image_sets:
        image_sets = image_sets | {"train": image_sets["trainval"]}
        image_sets.pop("val", None)  # it lies within trainval
    listed = {name: image_sets[name] for name in ("train", "val", "test") if name in image_sets}
    if listed:
        return {name: partial(_read_image_set, file) for name, file in listed.items()}

    inner = [each for each in sorted(folder.iterdir()) if each.is_dir() and _split_named(each)]
    found = [(_split_named(each), each, _undivided(each)) for each in inner]
    if any(reader for _, _, reader in found):
        return _one_each([(split, path, reader) for split, path, reader in found if reader])
    files = [file for file in _coco_files(folder) if _split_named(file)]
    if files:
        return _one_each([(_split_named(file), file, partial(read_coco, file)) for file in files])
    reader = _undivided(folder)
    return {"train": reader} if reader else {}


def _undivided(folder: Path) -> Callable[[], Split] | None:
    for place in (folder, folder / "Annotations", folder / "annotations"):
        if xml_files := files_in(place, {".xml"}):
            return partial(read_voc, xml_files, folder)
    files = _coco_files(folder)
    return _one_each([("train", file, partial(read_coco, file)) for file in files]).get("train")


def _coco_files(folder: Path) -> list[Path]:
    files = files_in(folder / "annotations", {".json"}) or files_in(folder, {".json"})
    return [file for file in files if not file.name.startswith(_OTHER_TASKS)]


def _one_each(candidates: list[tuple[str, Path, Callable[[], Split]]]) -> Readers:
    paths: dict[str, Path] = {}
    for split, path, _ in candidates:
        if paths.setdefault(split, path) != path:
            raise InputError(
                f"{paths[split]} and {path} could both be the {split} split. "
                "Name the ones to use with --data and --val."
            )
    return {split: reader for split, _, reader in candidates}


def _split_named(path: Path) -> str:
    words = re.findall(r"[a-z]+", path.stem.lower())
    return next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), "")


def _read_image_set(file: Path) -> Split:
    return read_voc(listed_files(file, file.absolute().parents[2] / "Annotations"), file)
