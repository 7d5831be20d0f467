"""Gives the records of TensorFlow Datasets the keys of the Object Detection API and TF-slim."""

from typing import Any

from hvd_detect.data.files.record_files import read_small_text
from hvd_detect.data.formats.label_map import LabelMap
from hvd_detect.data.problems import DataError

# Open Images has "bobjects", and WIDER FACE "faces".
_GROUPS = ("bobjects", "objects", "faces")
_FLAGS = {"is_crowd": "is_crowd", "is_group_of": "is_crowd"}
_FLAGS |= {"is_difficult": "difficult", "invalid": "difficult"}


def recognises(features: Any) -> bool:
    return "image" in features and "image/object/bbox/xmin" not in features


def translate(features: Any) -> str | None:
    """Adds those keys. Returns the name of the file that names the classes, if they are numbers."""
    group = next((x for x in _GROUPS if f"{x}/bbox" in features), None)
    if group is None:
        if "label" not in features:
            raise ValueError("has neither objects/bbox nor a label. Is it a set for another task?")
        features["image/class/label"].CopyFrom(features["label"])
        return "label.labels.txt"
    values = list(features[f"{group}/bbox"].float_list.value)
    top, left, bottom, right = (values[start::4] for start in range(4))
    if f"{group}/rotation_y" in features:
        # Its KITTI measures from the image's lower edge.
        top, bottom = ([1 - y for y in each] for each in (bottom, top))
    for key, column in {"ymin": top, "xmin": left, "ymax": bottom, "xmax": right}.items():
        features[f"image/object/bbox/{key}"].float_list.value[:] = column
    for theirs, ours in _FLAGS.items():
        if f"{group}/{theirs}" in features:
            flags = [int(x > 0) for x in features[f"{group}/{theirs}"].int64_list.value]
            features[f"image/object/{ours}"].int64_list.value[:] = flags
    for key in (x for x in ("label", "type") if f"{group}/{x}" in features):
        features["image/object/class/label"].CopyFrom(features[f"{group}/{key}"])
        return f"{group}-{key}.labels.txt"
    features["image/object/class/text"].bytes_list.value[:] = [group[:-1].encode()] * len(top)
    return None


def read_names(file: str) -> LabelMap:
    """One on each line, for the numbers from 0."""
    names = [name for line in read_small_text(file).splitlines() if (name := line.strip())]
    if not names:
        raise DataError(file, "", "lists no class. Write a name on each line.")
    labels: dict[str, int] = {}
    ids = {str(id): labels.setdefault(name, len(labels)) for id, name in enumerate(names)}
    return LabelMap(tuple(labels), ids, {})
