"""Gives the records of TensorFlow Datasets the keys of the Object Detection API and TF-slim."""

from typing import Any

from hvd_detect.data.files.record_files import read_small_text
from hvd_detect.data.formats.label_map import LabelMap
from hvd_detect.data.problems import DataError

# The objects' features lie under one of these. Open Images has the first, WIDER FACE the last.
_GROUPS = ("bobjects", "objects", "faces")
# Each flag of TensorFlow Datasets, with its name in the Object Detection API.
_FLAGS = {
    "is_crowd": "is_crowd",
    "is_group_of": "is_crowd",
    "is_difficult": "difficult",
    "invalid": "difficult",
}


def recognises(features: Any) -> bool:
    return "image" in features and "image/object/bbox/xmin" not in features


def translate(features: Any) -> str | None:
    """Adds the keys that `records.py` reads. Returns the file that names the classes, if any."""
    group = next((group for group in _GROUPS if f"{group}/bbox" in features), None)
    if group is None:
        if "label" not in features:
            raise ValueError("has neither objects/bbox nor a label. Is it a set for another task?")
        features["image/class/label"].CopyFrom(features["label"])
        return "label.labels.txt"
    count = _translate_boxes(features, group)
    for theirs, ours in _FLAGS.items():
        if f"{group}/{theirs}" in features:
            flags = [int(flag > 0) for flag in features[f"{group}/{theirs}"].int64_list.value]
            features[f"image/object/{ours}"].int64_list.value[:] = flags
    for key in ("label", "type"):
        if f"{group}/{key}" in features:
            features["image/object/class/label"].CopyFrom(features[f"{group}/{key}"])
            return f"{group}-{key}.labels.txt"
    # A set without classes has one, such as "face".
    only_class = group.removesuffix("s").encode()
    features["image/object/class/text"].bytes_list.value[:] = [only_class] * count
    return None


def _translate_boxes(features: Any, group: str) -> int:
    """Returns the number of boxes."""
    values = list(features[f"{group}/bbox"].float_list.value)
    ymin, xmin, ymax, xmax = (values[start::4] for start in range(4))
    if f"{group}/rotation_y" in features:
        # In TensorFlow Datasets, KITTI measures from the image's lower edge.
        ymin, ymax = [1 - y for y in ymax], [1 - y for y in ymin]
    for key, column in {"ymin": ymin, "xmin": xmin, "ymax": ymax, "xmax": xmax}.items():
        features[f"image/object/bbox/{key}"].float_list.value[:] = column
    return len(ymin)


def read_names(file: str) -> LabelMap:
    """Reads a class name from each line, for the numbers from 0."""
    names = [line.strip() for line in read_small_text(file).splitlines() if line.strip()]
    if not names:
        raise DataError(file, "", "lists no class. Write a name on each line.")
    classes = tuple(dict.fromkeys(names))
    label_of_name = {name: label for label, name in enumerate(classes)}
    label_of_id = {str(id): label_of_name[name] for id, name in enumerate(names)}
    return LabelMap(classes, label_of_id, label_of_text={})
