"""Finds the image that an annotation names, as a Windows or Mac computer would."""

import os
import re
import unicodedata
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path

from PIL import Image

# Pillow knows these kinds by name, but they hold no picture that it decodes by itself.
_NOT_PICTURES = {"BUFR", "EPS", "FITS", "GRIB", "HDF5", "IPTC", "MPEG", "PALM", "PDF", "WMF"}
IMAGE_SUFFIXES = {
    x for x, kind in Image.registered_extensions().items() if kind not in _NOT_PICTURES
}
UNDECODABLE = {".heic", ".heif", ".jxl", ".svg", ".exr", ".dcm", ".nii", ".dng", ".raw"}
UNDECODABLE |= {".nef", ".cr2", ".cr3", ".arw", ".orf", ".rw2", ".raf"}
UNDECODABLE -= IMAGE_SUFFIXES
IMAGE_FOLDER = re.compile(r"(jpe?g|png)?_?(images?|imgs?|photos?|pictures?)(_?\d+)?", re.I)


def suffix_of(name: str) -> str:
    return name[name.rfind(".") :].lower()


def image_stem(label: Path) -> str:
    """The name of a label file's image: "a" for a.xml, and for a.jpg.json."""
    stem = label.stem
    return stem.rpartition(".")[0] if suffix_of(stem) in IMAGE_SUFFIXES else stem


def files_in(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """A folder's files in order of name, without hidden ones such as a Mac's `._*`."""
    return [folder / name for name in _names_in(str(folder)) if suffix_of(name) in suffixes]


def folders_in(folder: Path) -> list[Path]:
    """A folder's folders in order of name, without hidden ones or any named like an image."""
    names = (x for x in _names_in(str(folder)) if suffix_of(x) not in IMAGE_SUFFIXES)
    return [path for name in names if (path := folder / name).is_dir()]


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class ImageFinder:
    """Finds an annotation file's images. All come from the folder that holds the first found."""

    def __init__(self, annotations: Path, inner: Sequence[str]) -> None:
        """Looks in those folders within the file's own, and within the one above it."""
        here = annotations.absolute().parent
        folders = [root / each for each in inner for root in (here, here.parent)]
        if here.name.lower() != "annotations":
            folders = folders[::2] + folders[1::2]
        self._folders = list(dict.fromkeys(map(str, folders)))
        self._listing = cache(_listing)
        self._written_as: dict[str, str] = {}
        self.searched: set[str] = set()

    def find(self, name: str) -> str:
        """Where the image is, or else where it should be. Raises ValueError if that is unclear."""
        name = name.replace("\\", "/").removeprefix("./")
        # Another computer's folders are dropped, from the left.
        parts = name.split("/")
        for tail in ("/".join(parts[start:]) for start in range(len(parts))):
            for folder in self._folders:
                if found := self._look_up(_joined(folder, tail)):
                    self._folders = [folder]
                    if folded(other := self._written_as.setdefault(found, name)) != folded(name):
                        raise ValueError(
                            f'"{other}" and "{name}" both lead to {found}. Add the missing image, '
                            "or write them alike."
                        )
                    return found
        return _joined(self._folders[0], name)

    def _look_up(self, path: str) -> str | None:
        folder, _, name = path.rpartition("/")
        exact, loose = self._listing(folder)
        self.searched.add(folder)
        found = name if name in exact else loose.get(folded(name))
        return found and f"{folder}/{found}"


def _joined(folder: str, name: str) -> str:
    return name if name.startswith("/") else f"{folder}/{name}"


def _names_in(folder: str, hidden: bool = False) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if hidden or name[0] != ".")  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return []


def _listing(folder: str) -> tuple[set[str], dict[str, str | None]]:
    """The names; and the image, if only one, for each name in any case or without its suffix."""
    try:
        names = _names_in(folder, hidden=True)
    except OSError:  # such as another user's home, named in an annotation
        names = []
    loose: dict[str, str | None] = {}
    for name in names:
        key = folded(name)
        if key[(dot := key.rfind(".")) :] in IMAGE_SUFFIXES:
            for each in (key, key[:dot]):
                loose[each] = None if each in loose else name
    return set(names), loose
