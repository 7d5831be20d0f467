"""Reads the data.yaml of a YOLO set."""

import re
from pathlib import Path
from typing import NamedTuple

import yaml

from hvd_detect.config.values import compose
from hvd_detect.data.discovery.sources import split_named
from hvd_detect.data.example import Skeleton
from hvd_detect.data.files.text_files import read_bytes
from hvd_detect.data.keypoints import numbered
from hvd_detect.data.problems import DataError, Problem


class Description(NamedTuple):
    file: Path
    names: dict[str, str]  # by id, in order
    splits: dict[str, tuple[str, ...]]  # folders of images, or lists of them, as written
    root: str
    has_keypoints: bool
    skeleton: Skeleton = Skeleton()
    keypoint_values: int = 3  # numbers for each: x and y, with or without a visibility
    keypoint_fault: Problem | None = None


def read_description(file: Path) -> Description:
    root = compose(read_bytes(file), str(file))
    pairs = root.value if isinstance(root, yaml.MappingNode) else []
    nodes: dict[str, yaml.Node] = {}
    for key, node in pairs:
        if nodes.setdefault(name := _text(key, file).lower(), node) is not node:
            raise _error(file, key, f"{name} is set twice. Keep one.")
    if "names" not in nodes:
        raise DataError(file, "", "has no names. Add a line such as: names: [cat, dog]")
    names = _read_names(nodes["names"], file)
    if "nc" in nodes and _text(nodes["nc"], file) != str(len(names)):
        raise _error(
            file, nodes["nc"], f"nc is not {len(names)}, the number of names. Correct one."
        )
    splits = {}
    for name in ("train", "valid", "validation", "val", "test"):
        node = nodes.get(name)
        items = node.value if isinstance(node, yaml.SequenceNode) else [node] if node else []
        if entries := tuple({text: 0 for item in items if (text := _text(item, file))}):
            splits[split_named(name)] = entries
    if not splits:
        raise DataError(file, "", "names no images. Add a line such as: train: images/train")
    folder = _text(nodes["path"], file) if "path" in nodes else ""
    description = Description(file, names, splits, folder, "kpt_shape" in nodes)
    try:
        return _with_keypoints(description, nodes) if description.has_keypoints else description
    except DataError as error:
        return description._replace(keypoint_fault=error.problem._replace(severity="keypoint"))


def _with_keypoints(description: Description, nodes: dict[str, yaml.Node]) -> Description:
    file = description.file

    def words(node: yaml.Node | None) -> list[str]:
        return [_text(x, file) for x in node.value] if isinstance(node, yaml.SequenceNode) else []

    shape = re.fullmatch("([1-9][0-9]{0,2}),([23])", ",".join(words(nodes["kpt_shape"])))
    if not shape:
        raise _error(
            file, nodes["kpt_shape"], "kpt_shape must be a count and 2 or 3, such as [17, 3]."
        )
    count, twins = int(shape[1]), words(nodes.get("flip_idx"))
    if "flip_idx" in nodes and sorted(twins) != sorted(map(str, range(count))):
        raise _error(file, nodes["flip_idx"], f"flip_idx must list each of 0 to {count - 1} once.")
    # They are listed by class, and the first class's stand for all.
    listed = nodes.get("kpt_names")
    names = words(
        listed.value[0][1] if isinstance(listed, yaml.MappingNode) and listed.value else listed
    )
    names = names if len(names) == len(set(names) - {""}) == count else list(numbered(count))
    skeleton = Skeleton(tuple(names), (), tuple(map(int, twins)))
    return description._replace(skeleton=skeleton, keypoint_values=int(shape[2]))


def _read_names(node: yaml.Node, file: Path) -> dict[str, str]:
    if isinstance(node, yaml.ScalarNode) or not node.value:
        raise _error(file, node, "names must be a list, such as [cat, dog].")
    names: dict[int, str] = {}
    for index, item in enumerate(node.value):
        key, value = item if isinstance(item, tuple) else (None, item)
        id, name = _text(key, file) if key else str(index), _text(value, file)
        if not (re.fullmatch("[0-9]{1,9}", id) and name) or int(id) in names:
            raise _error(file, value, "each class needs a name, and a number of its own from 0.")
        names[int(id)] = name
    return {str(id): name for id, name in sorted(names.items())}


def _text(node: yaml.Node, file: Path) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _error(file, node, "a plain word or path belongs here.")
    return "" if node.value in ("null", "~") and not node.style else node.value.strip()


def _error(file: Path, node: yaml.Node, text: str) -> DataError:
    return DataError(file, f"line {node.start_mark.line + 1}", text)
