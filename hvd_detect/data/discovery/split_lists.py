"""Finds and reads the lists of a split's images that VOC, KITTI, VoTT and Darknet keep."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath

from hvd_detect.data.discovery.image_files import files_in
from hvd_detect.data.discovery.sources import SPLITS, split_named
from hvd_detect.data.files.text_files import read_lines
from hvd_detect.errors import InputError

Lists = dict[str, list[Path]]  # the files that list each split's images

_LIST = re.compile(r"(?P<word>[a-z]+?)([-_ ]?(list|set|split|files|images|ids))?", re.I)
_FOR_A_CLASS = re.compile(r".+_(?P<word>train|val|trainval|test)", re.I)
# In a list for a class, each name is followed by whether its image shows that class.
_MARK = re.compile(r"\s+(-1|0|1)$")


def lists_in(folder: Path) -> Lists:
    """Finds lists such as train.txt and val_list.txt. Of two for one word, the first is taken."""
    by_word: Lists = {}
    for file in reversed(files_in(folder, {".txt"})):
        if named := _LIST.fullmatch(file.stem):
            by_word[named["word"].lower()] = [file]
    return _by_split(by_word)


def lists_by_class(folder: Path) -> Lists:
    """Finds lists such as cat_train.txt and dog_train.txt, which together give one split."""
    by_word: Lists = {}
    for file in files_in(folder, {".txt"}):
        if named := _FOR_A_CLASS.fullmatch(file.stem):
            by_word.setdefault(named["word"].lower(), []).append(file)
    return _by_split(by_word)


def darknet_lists(path: Path) -> Lists:
    """Finds the lists that a `.data` file names. `path` is that file or its folder."""
    return _by_split({key: [file] for key, file in darknet_settings(path).items()})


def darknet_settings(path: Path) -> dict[str, Path]:
    """Returns the files that a `.data` file names, by key. `path` is that file or its folder."""
    if path.is_file():
        return _read_darknet_settings(path)
    files = [file for file in files_in(path, {".data"}) if _is_short(file)]
    if not files:
        return {}
    settings = {file: _read_darknet_settings(file) for file in files}
    # Darknet brings some `.data` files of its own, whose lists are absent.
    first, *others = [file for file in files if "train" in settings[file]] or files
    for other in others:
        if settings[other] != settings[first]:
            raise InputError(f"{first} and {other} both describe a set. Name one with --data.")
    return settings[first]


def _read_darknet_settings(file: Path) -> dict[str, Path]:
    """A setting counts only if the file that it names lies beside this one."""
    neighbours = files_in(file.parent, {".txt", ".names", ".list", ".labels"})
    by_name = {neighbour.name: neighbour for neighbour in neighbours}
    names = {}
    for _line, text in read_lines(file):
        key, _, value = text.partition("=")
        names[key.strip()] = PureWindowsPath(value.strip()).name
    return {key: by_name[name] for key, name in names.items() if name in by_name}


def overlapping(lists: Lists, split: str) -> list[Path]:
    """Returns the lists whose images that split must not have.

    VoTT divides each class by itself, so it may list an image for training and for validation.
    """
    is_by_class = len(lists[split]) > 1
    if is_by_class and split != "train":
        return lists.get("train", [])
    return []


def listed_names(
    lists: Sequence[Path], without: Sequence[Path] = ()
) -> Iterator[tuple[Path, int, str]]:
    """Yields the file, the line and the name of each image that the lists `without` lack.

    A name that several lists share comes once.
    """
    earlier = {name for file in without for _, name in _names_in(file)}
    for file in lists:
        named = _names_in(file)
        for line, name in named:
            if name not in earlier:
                yield file, line, name
        earlier.update(name for _, name in named)


def _names_in(file: Path) -> list[tuple[int, str]]:
    lines = read_lines(file)
    is_for_a_class = not file.stem.isalpha() and all(_MARK.search(text) for _, text in lines)
    if is_for_a_class:
        return [(line, _MARK.sub("", text)) for line, text in lines]
    return lines


def _by_split(by_word: Lists) -> Lists:
    lists = {split_named(word) or word: files for word, files in by_word.items()}
    if "train" not in lists and "trainval" in lists:
        lists["train"] = lists["trainval"]
        lists.pop("val", None)  # its images lie within trainval
    return {split: lists[split] for split in SPLITS if split in lists}


def _is_short(file: Path) -> bool:
    return file.is_file() and file.stat().st_size < 2**12
