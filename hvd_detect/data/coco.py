"""Reads COCO instance files."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hvd_detect.data.example import Annotation, Split, make_example
from hvd_detect.data.images import upright_size
from hvd_detect.data.json_files import corners, identifier, read_json, reading
from hvd_detect.data.outlines import read_outline
from hvd_detect.errors import InputError


def read_coco(path: Path) -> Split:
    content = read_json(path)
    for key in ("images", "categories", "annotations"):
        if not isinstance(content, dict) or not isinstance(content.get(key), list):
            raise InputError(f'{path} is not a COCO annotation file: it has no "{key}" list.')
    classes, label_of_id = _read_categories(path, content["categories"])
    images = _read_images(path, content["images"])

    annotations: dict[str, list[Annotation]] = {image_id: [] for image_id in images}
    mask_faults = []
    for index, entry in enumerate(content["annotations"]):
        with reading(path, "annotation", index):
            image_id, category = identifier(entry["image_id"]), identifier(entry["category_id"])
            if image_id not in images:
                raise ValueError(f'image {image_id} is not listed in "images"')
            if category not in label_of_id:
                raise ValueError(f'category {category} is not listed in "categories"')
            annotation = Annotation(
                corners(entry["bbox"]),
                label_of_id[category],
                area=float(entry.get("area") or 0),
                crowd=bool(int(entry.get("iscrowd") or 0)),
            )
        try:
            with reading(path, "annotation", index):
                outline = read_outline(entry.get("segmentation"), images[image_id][1])
        except InputError as fault:
            outline = None
            mask_faults.append(str(fault))
        annotations[image_id].append(annotation._replace(outline=outline))

    mended: Counter[str] = Counter()
    examples = [
        make_example(image_id, *images[image_id], annotations[image_id], mended)
        # pycocotools breaks ties between scores by image id, and our scores must match its own.
        for image_id in _in_order(images)
    ]
    return Split(str(path), examples, classes, label_of_id, mended, tuple(mask_faults))


def _in_order(ids: Iterable[str]) -> list[str]:
    """By length first, which puts numbers in their order."""
    return sorted(ids, key=lambda each: (len(each), each))


def _read_categories(path: Path, entries: list[Any]) -> tuple[tuple[str, ...], dict[str, int]]:
    names: dict[str, str] = {}
    for index, entry in enumerate(entries):
        with reading(path, "category", index):
            category, name = identifier(entry["id"]), str(entry["name"]).strip()
            if entry["name"] is None or not name:
                raise ValueError("its name is empty")
            if names.setdefault(category, name) != name:
                raise ValueError(f'id {category} is both "{names[category]}" and "{name}"')
    ids = _in_order(names)
    classes = tuple(dict.fromkeys(names[category] for category in ids))
    return classes, {category: classes.index(names[category]) for category in ids}


def _read_images(path: Path, entries: list[Any]) -> dict[str, tuple[Path, tuple[int, int]]]:
    images: dict[str, tuple[Path, tuple[int, int]]] = {}
    folder = None
    for index, entry in enumerate(entries):
        with reading(path, "image", index):
            image_id, name = identifier(entry["id"]), entry["file_name"].replace("\\", "/")
            if image_id in images:
                raise ValueError(f"id {image_id} belongs to an earlier image too")
            folder = folder or _image_folder(path, name)
            file = (folder or path.parent.absolute()) / name
            size = int(float(entry.get("height") or 0)), int(float(entry.get("width") or 0))
            images[image_id] = file, size if min(size) > 0 else upright_size(file)
    return images


def _image_folder(path: Path, image_name: str) -> Path | None:
    """Beside the file, or where the official layout and its usual variants keep images."""
    here = path.parent.absolute()
    split = path.stem.removeprefix("instances_")
    folders = [
        root / inner
        for inner in (split, f"images/{split}", "", "images", "data", "JPEGImages")
        for root in (here, here.parent)
    ]
    return next((folder for folder in folders if (folder / image_name).is_file()), None)
