"""Finds the image that an annotation names, as a Windows or Mac computer would."""

import os
import re
import unicodedata
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from PIL import Image

# Pillow knows these kinds by name, but they hold no picture that it decodes by itself.
_NOT_PICTURES = {"BUFR", "EPS", "FITS", "GRIB", "HDF5", "IPTC", "MPEG", "PALM", "PDF", "WMF"}
IMAGE_SUFFIXES = {
    suffix for suffix, kind in Image.registered_extensions().items() if kind not in _NOT_PICTURES
}
_RAW_PHOTOGRAPHS = {".dng", ".raw", ".nef", ".cr2", ".cr3", ".arw", ".orf", ".rw2", ".raf"}
_OTHER_IMAGES = {".heic", ".heif", ".jxl", ".svg", ".exr", ".dcm", ".nii"}
UNDECODABLE = (_RAW_PHOTOGRAPHS | _OTHER_IMAGES) - IMAGE_SUFFIXES
IMAGE_FOLDER = re.compile(r"(jpe?g|png)?_?(images?|imgs?|photos?|pictures?)(_?\d+)?", re.I)


def suffix_of(name: str) -> str:
    return name[name.rfind(".") :].lower()


def image_stem(label: Path) -> str:
    """Returns the stem of a label file's image: "a" for a.xml, and for a.jpg.json."""
    stem = label.stem
    return stem.rpartition(".")[0] if suffix_of(stem) in IMAGE_SUFFIXES else stem


def files_in(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """Lists a folder's files in order of name, without hidden ones such as a Mac's `._*`."""
    return [folder / name for name in _names_in(str(folder)) if suffix_of(name) in suffixes]


def folders_in(folder: Path) -> list[Path]:
    """Lists a folder's folders in order of name, without hidden ones or any named as an image."""
    names = [name for name in _names_in(str(folder)) if suffix_of(name) not in IMAGE_SUFFIXES]
    return [folder / name for name in names if (folder / name).is_dir()]


def folded(name: str) -> str:
    """Returns a form of the name in which letter case and the encoding of accents do not count."""
    return unicodedata.normalize("NFC", name).casefold()


def by_stem(files: Sequence[Path]) -> dict[str, Path]:
    """Maps each file's stem to it, both as it is written and folded. The written one wins."""
    by_folded = {folded(file.stem): file for file in files}
    return by_folded | {file.stem: file for file in files}


class ImageFinder:
    """Finds an annotation file's images. All come from the folder that holds the first found."""

    def __init__(self, annotations: Path, subfolders: Sequence[str]) -> None:
        """The `subfolders` are looked for in the file's own folder, and in the one above it."""
        here = annotations.absolute().parent
        if here.name.lower() == "annotations":
            # The images are as likely to lie beside such a folder as within it.
            folders = [root / name for name in subfolders for root in (here, here.parent)]
        else:
            folders = [root / name for root in (here, here.parent) for name in subfolders]
        self._folders = list(dict.fromkeys(map(str, folders)))
        self._listing = cache(_listing)
        self._written_as: dict[str, str] = {}
        self.searched: set[str] = set()

    def find(self, name: str) -> str:
        """Returns where the image is, or else should be. Raises ValueError if that is unclear."""
        name = name.replace("\\", "/").removeprefix("./")
        # Another computer's folders are dropped, from the left.
        parts = name.split("/")
        for start in range(len(parts)):
            tail = "/".join(parts[start:])
            for folder in self._folders:
                if found := self._look_up(_joined(folder, tail)):
                    self._folders = [folder]
                    self._refuse_second_name(found, name)
                    return found
        return _joined(self._folders[0], name)

    def _look_up(self, path: str) -> str | None:
        folder, _, name = path.rpartition("/")
        listing = self._listing(folder)
        self.searched.add(folder)
        found = name if name in listing.names else listing.images.get(folded(name))
        return f"{folder}/{found}" if found else None

    def _refuse_second_name(self, image: str, name: str) -> None:
        first_name = self._written_as.setdefault(image, name)
        if folded(first_name) != folded(name):
            raise ValueError(
                f'"{first_name}" and "{name}" both lead to {image}. Add the missing image, '
                "or write them alike."
            )


def _joined(folder: str, name: str) -> str:
    return name if name.startswith("/") else f"{folder}/{name}"


def _names_in(folder: str, hidden: bool = False) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if hidden or name[0] != ".")  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return []


class _Listing(NamedTuple):
    names: set[str]
    # Each image by its folded name, with and without the suffix. None means that several fit.
    images: dict[str, str | None]


def _listing(folder: str) -> _Listing:
    try:
        names = _names_in(folder, hidden=True)
    except OSError:  # such as another user's home, named in an annotation
        names = []
    images: dict[str, str | None] = {}
    for name in names:
        folded_name = folded(name)
        if suffix_of(folded_name) in IMAGE_SUFFIXES:
            stem = folded_name.rpartition(".")[0]
            for key in (folded_name, stem):
                images[key] = None if key in images else name
    return _Listing(set(names), images)
