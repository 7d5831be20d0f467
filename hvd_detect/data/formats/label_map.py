"""Class names for TFRecords: the Object Detection API's label_map.pbtxt, or slim's labels.txt."""

import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from hvd_detect.data.files.record_files import matching, opened, read_small_text
from hvd_detect.data.files.text_files import PEEK_BYTES, legible_text
from hvd_detect.data.problems import DataError
from hvd_detect.errors import InputError

_EXAMPLE = "item { id: 1 name: 'cat' }"
_ITEM = re.compile(r"^[^#\n]*?\bitems?\s*:?\s*[{<\[]", re.IGNORECASE | re.MULTILINE | re.ASCII)
_LABEL_MAP_NAME = re.compile(r"label.?map|labels?\.pbtxt$", re.IGNORECASE)
# Fields that we do not read are listed too, so that a misspelt one is an error.
_SCHEMA = """
name: "label_map.proto"
message_type { name: "Keypoint"
  field { name: "id" number: 1 type: TYPE_INT32 }
  field { name: "label" number: 2 type: TYPE_STRING } }
message_type { name: "Item"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "id" number: 2 type: TYPE_INT32 }
  field { name: "display_name" number: 3 type: TYPE_STRING }
  field { name: "keypoints" number: 4 type_name: "Keypoint" label: LABEL_REPEATED }
  field { name: "ancestor_ids" number: 5 type: TYPE_INT32 label: LABEL_REPEATED }
  field { name: "descendant_ids" number: 6 type: TYPE_INT32 label: LABEL_REPEATED }
  field { name: "frequency" number: 7 type_name: "Frequency" }
  field { name: "instance_count" number: 8 type: TYPE_INT32 } }
message_type { name: "LabelMap"
  field { name: "item" number: 1 type_name: "Item" label: LABEL_REPEATED } }
enum_type { name: "Frequency"
  value { name: "UNSPECIFIED" number: 0 } value { name: "FREQUENT" number: 1 }
  value { name: "COMMON" number: 2 } value { name: "RARE" number: 3 } }
"""


class LabelMap(NamedTuple):
    classes: tuple[str, ...]  # in order of id; the display name, where there is one
    label_of_id: dict[str, int]
    label_of_text: dict[str, int]  # by name and by display name
    keypoints: tuple[str, ...] = ()  # in order of id


def label_map_near(file: str) -> str | None:
    """Returns the label map that lies beside a record file, or in a usual place above it."""
    # The folder becomes part of a glob, so its own special characters are escaped.
    folder = re.sub(r"([*?\[\\])", r"\\\1", file.rpartition("/")[0])
    above = folder.rpartition("/")[0]
    for place in (folder, above, f"{above}/annotations", f"{above}/training"):
        maps = distinct_label_maps(matching(f"{place}/*.pbtxt"))
        if len(maps) > 1:
            raise InputError(
                f"{' and '.join(maps)} could each be the label map of {file}. "
                "Name one: data.label_map=FILE"
            )
        if maps:
            return maps[0]
    return None


def distinct_label_maps(files: Iterable[str]) -> list[str]:
    """Returns the label maps among these .pbtxt files, or only the first if they all agree."""
    maps = [file for file in files if _is_meant_as_label_map(file)]
    if all(read_label_map(other) == read_label_map(maps[0]) for other in maps[1:]):
        return maps[:1]
    return maps


def _is_meant_as_label_map(file: str) -> bool:
    """Graphs and configs end in .pbtxt too. A broken label map counts, so that it is reported."""
    name = file.rpartition("/")[2]
    if name.startswith("."):
        return False
    if _LABEL_MAP_NAME.search(name):
        return True
    with opened(file) as stream:
        return bool(_ITEM.search(legible_text(stream.read(PEEK_BYTES))))


def read_label_map(file: str) -> LabelMap:
    items = _parse_items(file)
    label_of_class: dict[str, int] = {}
    label_of_id: dict[str, int] = {}
    label_of_text: dict[str, int] = {}
    for number, item in sorted(enumerate(items, 1), key=lambda numbered: numbered[1].id):
        texts = [text.strip() for text in (item.display_name, item.name) if text.strip()]
        if item.id == 0 and "background" in texts:
            continue
        if item.id < 1 or not texts:
            raise DataError(file, f"item {number}", f"needs a name, and an id from 1: {_EXAMPLE}")
        label = label_of_class.setdefault(texts[0], len(label_of_class))
        if label_of_id.setdefault(str(item.id), label) != label:
            raise DataError(file, f"item {number}", f"id {item.id} has two names. Correct one.")
        label_of_text |= dict.fromkeys(texts, label)
    if not label_of_class:
        raise DataError(file, "", f"lists no class. Write each as: {_EXAMPLE}")
    keypoints = sorted({(point.id, point.label) for item in items for point in item.keypoints})
    return LabelMap(
        classes=tuple(label_of_class),
        label_of_id=label_of_id,
        # One item's display name beats another item's name.
        label_of_text=label_of_text | label_of_class,
        keypoints=tuple(dict.fromkeys(name for _, name in keypoints)),
    )


def _parse_items(file: str) -> Sequence[Any]:
    lines = io.StringIO(read_small_text(file), newline=None)
    try:
        return text_format.ParseLines(lines, _new_message()).item
    except (text_format.ParseError, UnicodeError) as error:
        line = error.GetLine() if isinstance(error, text_format.ParseError) else None
        # Protobuf's message may begin with the place, as in "3:7 : ".
        cause = str(error).partition(" : ")[2] or str(error)
        raise DataError(
            file,
            f"line {line}" if line else "",
            f"is not a label map: {cause[:200].rstrip('.')}. "
            f"Write each class, with plain quotes, as: {_EXAMPLE}",
        ) from error


def label_map_text(names: dict[int, str], keypoints: Sequence[str] = ()) -> str:
    """Returns the text of a label map with these names by id."""
    label_map = _new_message()
    for id, name in names.items():
        points = [{"id": number, "label": label} for number, label in enumerate(keypoints)]
        label_map.item.add(id=id, name=name, keypoints=points)
    return text_format.MessageToString(label_map, as_utf8=True)


def _new_message() -> Any:
    message_type = _message_type()
    return message_type()


@cache
def _message_type() -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("LabelMap"))


def read_slim_labels(file: str) -> LabelMap:
    """Reads TF-slim's labels.txt, whose lines are like `0:daisy`."""
    names: dict[int, str] = {}
    for number, line in enumerate(read_small_text(file).splitlines(), 1):
        if not line.strip():
            continue
        id, _, name = (part.strip() for part in line.partition(":"))
        if not (id.isdecimal() and len(id) < 10 and name):
            raise DataError(file, f"line {number}", "is not a number and a class. Write: 0:daisy")
        if names.setdefault(int(id), name) != name:
            raise DataError(file, f"line {number}", f"class {id} has two names. Correct one.")
    if not names:
        raise DataError(file, "", "lists no class. Write each as: 0:daisy")
    # ImageNet has a crane that flies and one that lifts.
    repeated = {name for name, count in Counter(names.values()).items() if count > 1}
    ids = sorted(names)
    classes = tuple(f"{names[id]} ({id})" if names[id] in repeated else names[id] for id in ids)
    label_of_id = {str(id): label for label, id in enumerate(ids)}
    return LabelMap(classes, label_of_id, label_of_text={})
