"""Finds and indexes records of the Object Detection API, TF-slim and TFDS.

The images stay in their files.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hvd_detect.data.discovery import record_sets
from hvd_detect.data.discovery.sources import Source, Sources, by_files
from hvd_detect.data.example import Split
from hvd_detect.data.files.record_files import (
    NO_FILE,
    Record,
    features_of,
    file_stamp,
    matching,
    scan_records,
)
from hvd_detect.data.formats import tfds
from hvd_detect.data.formats.builder import SplitBuilder
from hvd_detect.data.formats.contract import FindOptions, Format, UsualPlaces, annotation_folders
from hvd_detect.data.formats.label_map import (
    LabelMap,
    label_map_near,
    read_label_map,
    read_slim_labels,
)
from hvd_detect.data.formats.reading import USUAL, ReadOptions
from hvd_detect.data.images import stored_size
from hvd_detect.data.keypoints import numbered
from hvd_detect.data.outlines import NO_OUTLINE, count_masks, in_record
from hvd_detect.data.problems import Problem, at_place
from hvd_detect.errors import suggestion
from hvd_detect.system.limits import MOST_FRACTION

_CORNERS = ("bbox/xmin", "bbox/ymin", "bbox/xmax", "bbox/ymax")
# The features under image/object/ that have a value for each object. Only the corners are needed.
_OBJECT_FEATURES = {
    **dict.fromkeys(_CORNERS, "float"),
    "area": "float",
    "is_crowd": "int64",
    "group_of": "int64",
    "difficult": "int64",
    "class/text": "bytes",
    "class/label": "int64",
}
_EMPTY_FEATURE_BYTES = 2
_MIXED = "some records have boxes, and some only image/class/label. Keep the two kinds apart."


class RecordSet(NamedTuple):
    """The record files of one split."""

    name: str
    files: Sequence[str]
    label_map: str | None


def is_list_of_records(data: str) -> bool:
    """Whether the text joins several record files or patterns with commas."""
    return "," in data and all(map(record_sets.names_records, data.split(",")))


def find_by_patterns(name: str, patterns: Sequence[str], reading: ReadOptions) -> Sources:
    """Makes one split of all the files that the patterns match."""
    files = [file for pattern in patterns for file in record_sets.files_of(pattern)]
    return {"train": _source(name, files, reading)}


def find_in_bucket(url: str, reading: ReadOptions) -> Sources:
    """The URL names records, or a folder that holds them."""
    if record_sets.names_records(url):
        return find_by_patterns(url, [url], reading)
    return by_files(_sources_among(matching(f"{url.rstrip('/')}/*"), reading))


def _find_in_file(file: Path, options: FindOptions) -> Sources:
    if record_sets.is_record(file.name) or file.suffix.lower() in ("", ".gz"):
        return {"train": _source(str(file), [str(file.absolute())], options.reading)}
    return {}


def _find_in_folder(folder: Path, options: FindOptions) -> list[Source]:
    for place in annotation_folders(folder):
        files = sorted(map(str, place.absolute().glob("*")))
        if sources := _sources_among(files, options.reading):
            return sources
    return []


def _sources_among(files: list[str], reading: ReadOptions) -> list[Source]:
    sets = record_sets.sets_among(files)
    for shards in sets.values():
        record_sets.require_all_shards(shards)
    return [_source(name, shards, reading) for name, shards in sets.items()]


def _source(name: str, files: list[str], reading: ReadOptions) -> Source:
    label_map = reading.label_map or label_map_near(files[0])
    return TFRECORD.source(name, RecordSet(name, files, label_map), reading)


def read_records(records: RecordSet, reading: ReadOptions = USUAL) -> Split:
    builder = SplitBuilder(records.name, reading.exif)
    builder.made_from += records.files
    if records.label_map:
        builder.made_from.append(records.label_map)
    reader = _RecordReader(builder, records.label_map)
    for file in records.files:
        with builder.noting_errors():
            for record, data in scan_records(file):
                with builder.noting_errors():
                    reader.add(record, features_of(record, data))
    return reader.finish()


class _RecordReader:
    """Adds each record's image and objects to a builder."""

    def __init__(self, builder: SplitBuilder, label_map: str | None) -> None:
        self._builder = builder
        self._classes = _Classes(label_map, builder)
        self._records: list[Record] = []  # of each image

    def add(self, record: Record, features: Any) -> None:
        record = record._replace(
            image_name=_first_text(features, "image/filename"),
            image_checksum=zlib.crc32(_encoded_image(features)),
        )
        with at_place(record.file, record.place):
            if tfds.recognises(features):
                names_file = tfds.translate(features)
                self._classes.use_names_of_tfds(names_file, record)
            image = self._add_image(features, record)
            has_one_class = _has_one_class(features)
            if has_one_class:
                self._add_class(features, record, image)
            else:
                self._add_boxes(features, record, image)
            if has_one_class != self._classes.are_of_whole_images:
                raise ValueError(_MIXED)

    def finish(self) -> Split:
        builder = self._builder
        classes = self._classes
        if classes.label_map:
            label_map = classes.label_map
            return builder.finish(label_map.classes, label_map.label_of_id, self._locate)
        if not classes.has_only_numbers:
            return builder.finish_by_name(classes.seen, self._locate, classes.id_of_text())
        text = "has numbers for classes and no label map, so the numbers are the names."
        fix = "Put labels.txt beside it." if classes.are_of_whole_images else "Set data.label_map."
        builder.warn(builder.source, "", f"{text} {fix}")
        return builder.finish(tuple(classes.seen), classes.seen, self._locate)

    def _locate(self, image: int, number: int) -> tuple[str, str]:
        record = self._records[image]
        return record.file, f"{record.place}, box {number}"

    def _add_image(self, features: Any, record: Record) -> int:
        height = max(_values(features, "image/height", "int64"), default=0)
        width = max(_values(features, "image/width", "int64"), default=0)
        # The Object Detection API reads an absent size as 1, and some scripts write that.
        if min(height, width) <= 1:
            height, width = stored_size(_encoded_image(features), (record.file, record.place))
        id = _first_text(features, "image/source_id") or record.image_name
        image = self._builder.add_image(id or str(len(self._records)), record, (height, width))
        self._records.append(record)
        return image

    def _add_class(self, features: Any, record: Record, image: int) -> None:
        ids = _values(features, "image/class/label", "int64")
        if len(ids) > 1:
            raise ValueError(
                f"has {len(ids)} of image/class/label. A classifier learns one an image."
            )
        if image == 0:
            self._classes.use_labels_of_slim(record)
        self._builder.add_class(image, self._classes.label("", ids[0], record))

    def _add_boxes(self, features: Any, record: Record, image: int) -> None:
        builder = self._builder
        height, width = builder.sizes[image]
        columns = _object_columns(features)
        boxes = _boxes_in_pixels(columns, height, width)
        count = len(boxes)
        masks = count_masks(features, (height, width))
        if masks not in (0, count):
            text = (
                f"has {count} boxes, but {masks:g} masks of the image's size. Write one for each."
            )
            builder.problems.append(Problem("mask", record.file, record.place, text))
        names, keypoints = self._keypoints(features, count, record)
        for index, box in enumerate(boxes):
            text = _class_text(columns["class/text"][index] or b"")
            label = self._classes.label(text, columns["class/label"][index], record)
            area = columns["area"][index] or 0.0
            # Some scripts write the area as a fraction of the image.
            is_in_pixels = math.isfinite(area) and area > 1
            builder.add_box(
                image,
                index + 1,
                box,
                label,
                area=area if is_in_pixels else 0.0,
                crowd=bool(columns["is_crowd"][index] or columns["group_of"][index]),
                difficult=bool(columns["difficult"][index]),
                outline=in_record(index) if masks == count else NO_OUTLINE,
            )
            if names:
                points = (keypoints[index] * [width, height, 1]).round(2)
                builder.add_keypoints(
                    names, points.ravel().tolist(), self._locate(image, index + 1)
                )

    def _keypoints(
        self, features: Any, objects: int, record: Record
    ) -> tuple[Sequence[str], np.ndarray]:
        label_map = self._classes.label_map
        try:
            return _read_keypoints(features, objects, label_map.keypoints if label_map else ())
        except ValueError as error:
            problem = Problem("keypoint", record.file, record.place, str(error))
            self._builder.problems.append(problem)
            return (), np.zeros(0)


class _Classes:
    """The records' classes. As in the Object Detection API, a box's text beats its number."""

    def __init__(self, label_map_file: str | None, builder: SplitBuilder) -> None:
        self._builder = builder
        self._file = label_map_file
        self.label_map = read_label_map(label_map_file) if label_map_file else None
        self.are_of_whole_images = False
        self._is_tfds = False
        # Without a label map, the records themselves name the classes.
        self.seen: dict[str, int] = {}  # each name's label
        self.has_only_numbers = True
        self._names_with_ids: set[tuple[str, int | None]] = set()

    def use_labels_of_slim(self, record: Record) -> None:
        self.are_of_whole_images = True
        if not self._is_tfds:
            self._use_names_beside(record, "labels.txt", read_slim_labels)

    def use_names_of_tfds(self, file_name: str | None, record: Record) -> None:
        if self._is_tfds:
            return
        self._is_tfds = True
        self.label_map = None
        if file_name:
            self._use_names_beside(record, file_name, tfds.read_names)

    def _use_names_beside(
        self, record: Record, file_name: str, read: Callable[[str], LabelMap]
    ) -> None:
        folder = record.file.rpartition("/")[0]
        file = f"{folder}/{file_name}"
        # The index also changes if the file is added later.
        self._builder.made_from.append(file)
        if file_stamp(file) != NO_FILE:
            self.label_map = read(file)
            self._file = file

    def id_of_text(self) -> dict[str, str] | None:
        """Returns the records' own ids, if they pair off with the texts."""
        ids = {id for _, id in self._names_with_ids if id is not None}
        if len(ids) == len(self._names_with_ids) == len(self.seen):
            return {name: str(id) for name, id in self._names_with_ids}
        return None

    def label(self, text: str, id: int | None, record: Record) -> int:
        if not text and id is None:
            raise ValueError("has neither image/object/class/text nor image/object/class/label.")
        if self.label_map is None:
            return self._label_without_map(text, id)
        by_id = self.label_map.label_of_id.get(str(id))
        if not text:
            if by_id is None:
                counts_from_0 = self.are_of_whole_images or self._is_tfds
                hint = "" if counts_from_0 else ", whose ids count from 1"
                raise ValueError(f"class {id} is not in {self._file}{hint}. Add it.")
            return by_id
        by_text = self.label_map.label_of_text.get(text)
        if by_text is None:
            hint = suggestion(text, self.label_map.label_of_text) or " Add it there."
            raise ValueError(f'class "{text}" is not in {self._file}.{hint}')
        if id is not None and by_id != by_text:
            message = f'label {id} is not the id of "{text}" in {self._file}; the text decides.'
            kind = "box whose label disagrees with the class text, which decides"
            self._builder.warn(record.file, record.place, message, kind=kind)
        return by_text

    def _label_without_map(self, text: str, id: int | None) -> int:
        if text:
            self.has_only_numbers = False
        name = text or str(id)
        self._names_with_ids.add((name, id))
        return self.seen.setdefault(name, len(self.seen))


def _has_one_class(features: Any) -> bool:
    """Whether the image has one class. ImageNet's records have boxes too, but without classes."""

    def has(key: str) -> bool:
        return features[key].ByteSize() > _EMPTY_FEATURE_BYTES

    objects_have_classes = has("image/object/class/label") or has("image/object/class/text")
    return has("image/class/label") and not objects_have_classes


def _object_columns(features: Any) -> dict[str, list[Any]]:
    """Returns each feature's value for each object. A feature that is absent gives None for all."""
    columns = {
        key: _values(features, f"image/object/{key}", kind)
        for key, kind in _OBJECT_FEATURES.items()
    }
    count = max(map(len, columns.values()))
    for key, column in columns.items():
        if not column and key not in _CORNERS:
            columns[key] = [None] * count
        elif len(column) != count:
            raise ValueError(
                f"has {count} objects, but {len(column)} of image/object/{key}. Write one for each."
            )
    return columns


def _boxes_in_pixels(columns: dict[str, list[Any]], height: int, width: int) -> list[list[float]]:
    fractions = np.array([columns[corner] for corner in _CORNERS]).T  # [objects, 4]
    largest = abs(fractions).max(initial=0)
    if largest > MOST_FRACTION or np.isnan(largest):
        raise ValueError(
            f"a corner is {largest:g}, where fractions from 0 to 1 belong. If they "
            "are pixels, divide by the image's width and height. If not, check that size."
        )
    # The rounding gives back the pixels that the float32 fractions were made from.
    decimals = 3 if max(height, width) < 8192 else 2
    return (fractions * (width, height, width, height)).round(decimals).tolist()


def _read_keypoints(
    features: Any, objects: int, label_map_names: Sequence[str]
) -> tuple[Sequence[str], np.ndarray]:
    """Returns the keypoints' names, and [objects, keypoints, 3]: x, y as fractions, visibility."""
    x = _values(features, "image/object/keypoint/x", "float")
    y = _values(features, "image/object/keypoint/y", "float")
    visibility = _values(features, "image/object/keypoint/visibility", "int64")
    texts = _values(features, "image/object/keypoint/text", "bytes")
    if not (x or y):
        return (), np.zeros(0)
    per_object = len(x) // objects if objects else 0
    total = per_object * objects
    is_complete = (
        len(x) == len(y) == total
        and len(visibility) in (0, total)
        and len(texts) in (0, total)
        and texts == texts[:per_object] * objects
    )
    if not is_complete:
        raise ValueError(
            f"has {objects} boxes, {len(x)} keypoint/x and {len(y)} keypoint/y. Write every "
            "keypoint for each box, in one order, with a visibility of 0 if it is not marked."
        )
    names = [_class_text(text) for text in texts[:per_object]] or label_map_names
    each_has_its_own_name = len(names) == len(set(names) - {""}) == per_object
    if not each_has_its_own_name:
        names = numbered(per_object)
    points = np.array([x, y, visibility or [2] * total]).T
    # The Object Detection API also marks an absent keypoint with NaN.
    points[~np.isfinite(points).all(axis=1)] = 0
    return names, points.reshape(objects, per_object, 3)


def _values(features: Any, key: str, kind: str) -> list[Any]:
    """`kind` is "float", "int64" or "bytes"."""
    found = features[key].WhichOneof("kind")
    if not found:
        return []
    values = list(getattr(features[key], found).value)
    if values and found != f"{kind}_list":
        raise ValueError(f"{key} is a {found}. Write it as a {kind}_list.")
    return values


def _encoded_image(features: Any) -> bytes:
    return features["image/encoded"].bytes_list.value[0]


def _first_text(features: Any, key: str) -> str:
    """Returns a name that only messages and results files use, and that so need not be UTF-8."""
    return next(iter(features[key].bytes_list.value), b"").decode(errors="replace")


def _class_text(text: bytes) -> str:
    try:
        return text.decode().strip()
    except UnicodeDecodeError as error:
        raise ValueError(f"the class text {text!r} is not UTF-8. Encode it so.") from error


TFRECORD = Format(
    "tfrecord", UsualPlaces(_find_in_file, _find_in_folder, by_file_names=by_files), read_records
)
