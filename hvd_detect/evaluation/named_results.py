"""The detections.json of `predict` names images and classes, where COCO's results give ids."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from hvd_detect.data.example import Split
from hvd_detect.data.files.record_files import Record
from hvd_detect.data.problems import DataError
from hvd_detect.errors import InputError
from hvd_detect.system import console

_NAMED = "file_name", "category"


def with_ids(
    entries: list[dict[str, Any]], path: Path, split: Split
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each entry's number, and the entry with the split's ids. What the split lacks is left out."""
    if not any("bbox" in entry for entry in entries):
        raise InputError(f"{path} has no boxes. To score a classifier, give evaluate its run.")
    for number, entry in enumerate(entries):
        if lacking := [key for key in _NAMED if entry.get(key) in (None, "")]:
            raise DataError(path, f"result {number + 1}", f"has no {lacking[0]}. Add it.")
    files, names = (dict.fromkeys(str(x.get(key)) for x in entries) for key in _NAMED)
    image_ids = _image_ids(files, path, split)
    class_ids = {split.classes[label]: id for id, label in split.label_of_id.items()}
    for kind, listed, known in (("images", files, image_ids), ("classes", names, class_ids)):
        unknown = [name for name in listed if name not in known]
        text = f'{kind} in {path} are not in {split.source}, such as "{(unknown or [""])[0]}".'
        if len(unknown) == len(listed):
            raise InputError(f"the {text} Give the --data that was predicted on.")
        if unknown:
            console.warn(f"{len(unknown)} of {len(listed)} {text} They are not scored.")
    for number, entry in enumerate(entries):
        file, name = (str(entry.get(key)) for key in _NAMED)
        if file in image_ids and name in class_ids:
            yield number, entry | {"image_id": image_ids[file], "category_id": class_ids[name]}


def _image_ids(files: Collection[str], path: Path, split: Split) -> dict[str, str]:
    """By the very file, if any is one of the split's; or else by the end of each path."""
    own = {
        id: image.image_name if isinstance(image, Record) else image
        for id, image in zip(split.examples.ids, split.examples.images, strict=True)
        if not isinstance(image, bytes)
    }
    id_of_file = {os.path.realpath(name): id for id, name in own.items()}
    same = {x: id_of_file.get(os.path.realpath(x.replace("\0", ""))) for x in files}
    if any(same.values()):
        return {file: id for file, id in same.items() if id}
    listed, owned = _by_ending({x: x for x in files}), _by_ending(own)
    found: dict[str, str] = {}
    for id, name in own.items():
        if ending := next((x for x in _endings(name) if x in listed), None):
            # A longer ending may show that the file is another image's.
            candidates = [
                x for x in listed[ending] if next(y for y in _endings(x) if y in owned) == ending
            ]
            if len(candidates) > 1 or (candidates and len(owned[ending]) > 1):
                raise InputError(
                    f'{path}: several images are named "{"/".join(ending)}", and their folders do '
                    f"not tell them apart. Run predict on the images of {split.source} alone."
                )
            found |= dict.fromkeys(candidates, id)
    return found


def _endings(name: str) -> list[tuple[str, ...]]:
    """The longest first."""
    parts = PureWindowsPath(name).parts
    return [parts[start:] for start in range(len(parts))]


def _by_ending(names: dict[str, str]) -> dict[tuple[str, ...], list[str]]:
    keys = defaultdict(list)
    for key, name in names.items():
        for ending in _endings(name):
            keys[ending].append(key)
    return keys
