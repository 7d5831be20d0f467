"""Text files that list a split's images, as VOC, KITTI, VoTT and Darknet keep them."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath

from hvd_detect.data.formats.image_files import files_in
from hvd_detect.data.formats.sources import SPLITS, split_named
from hvd_detect.data.text_files import read_lines

Lists = dict[str, list[Path]]

_FOR_A_CLASS = re.compile(r".+_(train|val|trainval|test)", re.I)
# In a list for a class, each name is followed by whether its image shows that class.
_MARK = re.compile(r"\s+(-1|0|1)$")


def lists_in(folder: Path) -> Lists:
    files = files_in(folder, {".txt"})
    return _by_split({x.stem.lower(): [x] for x in files[::-1] if x.stem.isalpha()})


def lists_by_class(folder: Path) -> Lists:
    """Such as cat_train.txt and dog_train.txt, which together give the training split."""
    found: Lists = {}
    for file in files_in(folder, {".txt"}):
        if named := _FOR_A_CLASS.fullmatch(file.stem):
            found.setdefault(named[1].lower(), []).append(file)
    return _by_split(found)


def darknet_settings(folder: Path) -> dict[str, Path]:
    """The files that a `.data` file there names, by its keys. They lie beside it, or nowhere."""
    lines = (x for file in files_in(folder, {".data"})[:1] if _is_short(file) for x in _text(file))
    pairs = ((key.strip(), value.strip()) for key, _, value in (x.partition("=") for x in lines))
    beside = {file.name: file for file in files_in(folder, {".txt", ".names", ".list", ".labels"})}
    names = {key: PureWindowsPath(value).name for key, value in pairs}
    return {key: beside[name] for key, name in names.items() if name in beside}


def darknet_lists(folder: Path) -> Lists:
    return _by_split({key: [file] for key, file in darknet_settings(folder).items()})


def overlapping(lists: Lists, split: str) -> list[Path]:
    """The lists whose images that split must not have. VoTT divides each class by itself."""
    is_by_class = not lists[split][0].stem.isalpha() and len(lists[split]) > 1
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


def _text(file: Path) -> list[str]:
    return [text for _, text in read_lines(file)]
