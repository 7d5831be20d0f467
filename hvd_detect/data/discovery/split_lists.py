"""Text files that list a split's images, as VOC, KITTI, VoTT and Darknet keep them."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath

from hvd_detect.data.discovery.image_files import files_in
from hvd_detect.data.discovery.sources import SPLITS, split_named
from hvd_detect.data.files.text_files import read_lines
from hvd_detect.errors import InputError

Lists = dict[str, list[Path]]

_LIST = re.compile(r"(?P<word>[a-z]+?)([-_ ]?(list|set|split|files|images|ids))?", re.I)
_FOR_A_CLASS = re.compile(r".+_(train|val|trainval|test)", re.I)
# In a list for a class, each name is followed by whether its image shows that class.
_MARK = re.compile(r"\s+(-1|0|1)$")


def lists_in(folder: Path) -> Lists:
    named = ((_LIST.fullmatch(x.stem), x) for x in files_in(folder, {".txt"})[::-1])
    return _by_split({found["word"].lower(): [x] for found, x in named if found})


def lists_by_class(folder: Path) -> Lists:
    """Such as cat_train.txt and dog_train.txt, which together give the training split."""
    found: Lists = {}
    for file in files_in(folder, {".txt"}):
        if named := _FOR_A_CLASS.fullmatch(file.stem):
            found.setdefault(named[1].lower(), []).append(file)
    return _by_split(found)


def darknet_settings(path: Path) -> dict[str, Path]:
    """The files that a `.data` file names and that lie beside it. `path` may be its folder."""
    if not path.is_file():
        found = {x: darknet_settings(x) for x in files_in(path, {".data"}) if _is_short(x)}
        # Darknet brings some of its own, whose lists are absent.
        usable = [file for file, settings in found.items() if "train" in settings] or list(found)
        if other := next((x for x in usable if found[x] != found[usable[0]]), None):
            raise InputError(f"{usable[0]} and {other} both describe a set. Name one with --data.")
        return found[usable[0]] if usable else {}
    beside = {x.name: x for x in files_in(path.parent, {".txt", ".names", ".list", ".labels"})}
    pairs = (text.partition("=")[::2] for _, text in read_lines(path))
    names = {key.strip(): PureWindowsPath(value.strip()).name for key, value in pairs}
    return {key: beside[name] for key, name in names.items() if name in beside}


def darknet_lists(path: Path) -> Lists:
    return _by_split({key: [file] for key, file in darknet_settings(path).items()})


def overlapping(lists: Lists, split: str) -> list[Path]:
    """The lists whose images that split must not have. VoTT divides each class by itself."""
    is_by_class = len(lists[split]) > 1
    return lists.get("train", []) if is_by_class and split != "train" else []


def listed_names(
    lists: Sequence[Path], without: Sequence[Path] = ()
) -> Iterator[tuple[Path, int, str]]:
    """Each name with its file and line. One that several lists share comes once."""
    earlier = {name for _, _, name in listed_names(without)} if without else set()
    for file in lists:
        lines = read_lines(file)
        is_marked = all(_MARK.search(text) for _, text in lines) and not file.stem.isalpha()
        named = [(line, _MARK.sub("", text) if is_marked else text) for line, text in lines]
        yield from ((file, line, name) for line, name in named if name not in earlier)
        earlier.update(name for _, name in named)


def _by_split(by_word: Lists) -> Lists:
    lists = {split_named(word) or word: files for word, files in by_word.items()}
    if "train" not in lists and "trainval" in lists:
        lists["train"] = lists["trainval"]
        lists.pop("val", None)  # it lies within trainval
    return {name: lists[name] for name in SPLITS if name in lists}


def _is_short(file: Path) -> bool:
    return file.is_file() and file.stat().st_size < 2**12
