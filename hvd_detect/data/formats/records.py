"""Indexes records of the Object Detection API, TF-slim and TFDS. Images stay in their files."""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hvd_detect.data.example import Split
from hvd_detect.data.files.record_files import (
    NO_FILE,
    Record,
    features_of,
    file_stamp,
    scan_records,
)
from hvd_detect.data.formats import tfds
from hvd_detect.data.formats.builder import SplitBuilder
from hvd_detect.data.formats.label_map import LabelMap, read_label_map, read_slim_labels
from hvd_detect.data.formats.reading import USUAL, ReadOptions
from hvd_detect.data.images import stored_size
from hvd_detect.data.keypoints import numbered
from hvd_detect.data.outline_store import NO_OUTLINE, count_masks, in_record
from hvd_detect.data.problems import Problem, at_place
from hvd_detect.errors import suggestion
from hvd_detect.system.limits import MOST_FRACTION

_CORNERS = ("bbox/xmin", "bbox/ymin", "bbox/xmax", "bbox/ymax")
_OPTIONAL = ("area", "is_crowd", "group_of", "difficult", "class/text", "class/label")
_MIXED = "some records have boxes, and some only image/class/label. Keep the two kinds apart."


def read_records(
    source: str, files: Sequence[str], label_map: str | None, reading: ReadOptions = USUAL
) -> Split:
    builder, records = SplitBuilder(source, reading.exif), []
    builder.made_from += [*files, *filter(None, [label_map])]
    classes = _Classes(label_map, builder)
    for file in files:
        with builder.noting_errors():
            for record, data in scan_records(file):
                with builder.noting_errors():
                    features = features_of(record, data)
                    record = record._replace(
                        image_name=_first_text(features, "image/filename"),
                        image_checksum=zlib.crc32(features["image/encoded"].bytes_list.value[0]),
                    )
                    with at_place(file, record.place):
                        if tfds.recognises(features):
                            classes.use_names_of_tfds(tfds.translate(features), record)
                        image = _add_image(features, record, builder)
                        records.append(record)
                        add = _add_class if _has_one_class(features) else _add_boxes
                        add(features, record, image, classes, builder)
                        if (add is _add_class) != classes.are_of_images:
                            raise ValueError(_MIXED)

    def locate(image: int, number: int) -> tuple[str, str]:
        return records[image].file, f"{records[image].place}, box {number}"

    if classes.known:
        return builder.finish(classes.known.classes, classes.known.label_of_id, locate)
    if classes.has_only_numbers:
        text = "has numbers for classes and no label map, so the numbers are the names."
        fix = "Put labels.txt beside it." if classes.are_of_images else "Set data.label_map."
        builder.problems.append(Problem("warning", source, "", f"{text} {fix}"))
        return builder.finish(tuple(classes.seen), classes.seen, locate)
    return builder.finish_by_name(classes.seen, locate, classes.id_of_text())


class _Classes:
    """The records' classes. As in the Object Detection API, a box's text beats its number."""

    def __init__(self, label_map: str | None, builder: SplitBuilder) -> None:
        self._file, self._builder = label_map, builder
        self.known = read_label_map(label_map) if label_map else None
        self.seen: dict[str, int] = {}
        self._pairs: set[tuple[str, int | None]] = set()
        self.has_only_numbers, self.are_of_images, self._is_tfds = True, False, False

    def use_slims_labels(self, record: Record) -> None:
        self.are_of_images = True
        if not self._is_tfds:
            self._use_names("labels.txt", read_slim_labels, record)

    def use_names_of_tfds(self, name: str | None, record: Record) -> None:
        if not self._is_tfds:
            self._is_tfds, self.known = True, None
            if name:
                self._use_names(name, tfds.read_names, record)

    def _use_names(self, name: str, read: Callable[[str], LabelMap], record: Record) -> None:
        """From the file of that name, if it lies beside the record."""
        self._builder.made_from.append(file := f"{record.file.rpartition('/')[0]}/{name}")
        if file_stamp(file) != NO_FILE:
            self._file, self.known = file, read(file)

    def id_of_text(self) -> dict[str, str] | None:
        """Without a label map, the records' own ids, if they pair off with the texts."""
        ids = {id for _, id in self._pairs if id is not None}
        is_one_to_one = len(ids) == len(self._pairs) == len(self.seen)
        return {text: str(id) for text, id in self._pairs} if is_one_to_one else None

    def label(self, text: str, id: int | None, record: Record) -> int:
        if not text and id is None:
            raise ValueError("has neither image/object/class/text nor image/object/class/label.")
        if self.known is None:
            self.has_only_numbers &= not text
            self._pairs.add((text or str(id), id))
            return self.seen.setdefault(text or str(id), len(self.seen))
        by_id, by_text = self.known.label_of_id.get(str(id)), self.known.label_of_text.get(text)
        if not text and by_id is None:
            hint = ", whose ids count from 1" if not (self.are_of_images or self._is_tfds) else ""
            raise ValueError(f"class {id} is not in {self._file}{hint}. Add it.")
        if text and by_text is None:
            hint = suggestion(text, self.known.label_of_text) or " Add it there."
            raise ValueError(f'class "{text}" is not in {self._file}.{hint}')
        if text and id is not None and by_id != by_text:
            message = f'label {id} is not the id of "{text}" in {self._file}; the text decides.'
            kind = "box whose label disagrees with the class text, which decides"
            self._builder.problems.append(
                Problem("warning", record.file, record.place, message, kind)
            )
        label = by_text if text else by_id
        assert label is not None
        return label


def _add_image(features: Any, record: Record, builder: SplitBuilder) -> int:
    height, width = (
        max(_values(features, f"image/{x}", "int64"), default=0) for x in ("height", "width")
    )
    # The Object Detection API reads an absent size as 1, and some scripts write that.
    if min(height, width) <= 1:
        content = features["image/encoded"].bytes_list.value[0]
        height, width = stored_size(content, (record.file, record.place))
    id = _first_text(features, "image/source_id") or record.image_name or str(len(builder.sizes))
    return builder.add_image(id, record, (height, width))


def _has_one_class(features: Any) -> bool:
    """Whether the image has one class. ImageNet's records have boxes too, but without classes."""
    keys = "image/class/label", "image/object/class/label", "image/object/class/text"
    of_image, *of_objects = (features[key].ByteSize() > 2 for key in keys)
    return of_image and not any(of_objects)


def _add_class(
    features: Any, record: Record, image: int, classes: _Classes, builder: SplitBuilder
) -> None:
    ids = _values(features, "image/class/label", "int64")
    if len(ids) > 1:
        raise ValueError(f"has {len(ids)} of image/class/label. A classifier learns one an image.")
    if image == 0:
        classes.use_slims_labels(record)
    builder.add_class(image, classes.label("", ids[0], record))


def _add_boxes(
    features: Any, record: Record, image: int, classes: _Classes, builder: SplitBuilder
) -> None:
    kinds = ["float"] * 5 + ["int64"] * 3 + ["bytes", "int64"]
    keys = [f"image/object/{key}" for key in (*_CORNERS, *_OPTIONAL)]
    columns = [_values(features, key, kind) for key, kind in zip(keys, kinds, strict=True)]
    count, size = max(map(len, columns)), builder.sizes[image]
    for number, (key, column) in enumerate(zip(keys, columns, strict=True)):
        if len(column) != count and (column or number < len(_CORNERS)):
            raise ValueError(
                f"has {count} objects, but {len(column)} of {key}. Write one for each."
            )
    fractions = np.array(columns[:4]).T
    if not abs(fractions).max(initial=0) <= MOST_FRACTION:
        raise ValueError(
            f"a corner is {abs(fractions).max():g}, where fractions from 0 to 1 belong. If they "
            "are pixels, divide by the image's width and height. If not, check that size."
        )
    masks = count_masks(features, size)
    if masks not in (0, count):
        text = f"has {count} boxes, but {masks:g} masks of the image's size. Write one for each."
        builder.problems.append(Problem("mask", record.file, record.place, text))
    # The rounding gives back the pixels that the float32 fractions were made from.
    boxes = (fractions * (size[::-1] * 2)).round(3 if max(size) < 8192 else 2).tolist()
    names, keypoints = _keypoints(features, count, record, classes, builder)
    rest = zip(*(column or [None] * count for column in columns[4:]), strict=True)
    for number, (area, crowd, group, difficult, text, id) in enumerate(rest):
        builder.add_box(
            image,
            number + 1,
            boxes[number],
            classes.label(_decoded(text or b""), id, record),
            # Some scripts write the area as a fraction of the image.
            area if area and math.isfinite(area) and area > 1 else 0.0,
            bool(crowd or group),
            bool(difficult),
            in_record(number) if masks == count else NO_OUTLINE,
        )
        if names:
            marks = (keypoints[number] * [size[1], size[0], 1]).round(2).ravel().tolist()
            builder.add_keypoints(names, marks, (record.file, f"{record.place}, box {number + 1}"))


def _keypoints(
    features: Any, count: int, record: Record, classes: _Classes, builder: SplitBuilder
) -> tuple[Sequence[str], np.ndarray]:
    """Their names, and [objects, keypoints, 3] in fractions. Every object must list them all."""
    kinds = {"x": "float", "y": "float", "visibility": "int64", "text": "bytes"}
    try:
        x, y, seen, texts = (
            _values(features, f"image/object/keypoint/{k}", v) for k, v in kinds.items()
        )
        if not (x or y):
            return (), np.zeros(0)
        each, spare = divmod(len(x), count or len(x) + 1)
        is_repeated = texts == texts[:each] * count
        if spare or len(y) != len(x) or {len(seen), len(texts)} - {0, len(x)} or not is_repeated:
            raise ValueError(
                f"has {count} boxes, {len(x)} keypoint/x and {len(y)} keypoint/y. Write every "
                "keypoint for each box, in one order, with a visibility of 0 if it is not marked."
            )
        listed = classes.known.keypoints if classes.known else ()
        names = list(map(_decoded, texts[:each])) or (listed if len(listed) == each else ())
    except ValueError as error:
        builder.problems.append(Problem("keypoint", record.file, record.place, str(error)))
        return (), np.zeros(0)
    points = np.array([x, y, seen or [2] * len(x)]).T
    # The Object Detection API also marks an absent one with NaN.
    points[~np.isfinite(points).all(axis=1)] = 0
    is_named = len(set(names) - {""}) == each
    return names if is_named else numbered(each), points.reshape(count, each, 3)


def _values(features: Any, key: str, kind: str) -> list[Any]:
    found = features[key].WhichOneof("kind")
    values = list(getattr(features[key], found).value) if found else []
    if values and found != f"{kind}_list":
        raise ValueError(f"{key} is a {found}. Write it as a {kind}_list.")
    return values


def _first_text(features: Any, key: str) -> str:
    """A name, which only messages and results files use."""
    return next(iter(features[key].bytes_list.value), b"").decode(errors="replace")


def _decoded(text: bytes) -> str:
    try:
        return text.decode().strip()
    except UnicodeDecodeError as error:
        raise ValueError(f"the class text {text!r} is not UTF-8. Encode it so.") from error
