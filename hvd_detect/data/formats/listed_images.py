"""Collects the images that a split's files list, each with its objects in the format's own form."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from hvd_detect.data.discovery.image_finder import ImageFinder
from hvd_detect.data.discovery.set_files import SetFiles
from hvd_detect.data.discovery.sources import split_word
from hvd_detect.data.example import Split
from hvd_detect.data.files.json_files import ENTRY_FAULTS, described
from hvd_detect.data.formats.builder import SplitBuilder, check_count
from hvd_detect.data.formats.drawn_shapes import ONLY_CLASS, Boxless, Shape, ShapeCollector, Size
from hvd_detect.data.formats.reading import ReadOptions
from hvd_detect.data.images import upright_size
from hvd_detect.data.problems import DataError, Problem

# An entry's faults, with those of a list that is too short.
_FAULTS = (*ENTRY_FAULTS, IndexError)


class Entry(NamedTuple):
    """Where an image is listed."""

    file: Path
    place: str  # such as "line 7"


class ListedImage(NamedTuple):
    entry: Entry
    objects: Sequence[Any]
    size: Size


def names_in_address(address: Any) -> list[str]:
    """Returns the paths that an image may have here, if a path or a URL names it."""
    if not isinstance(address, str) or not address.strip():
        raise ValueError("it names no image. Give the image's file.")
    address = address.strip()
    if address.startswith(("http://", "https://", "file://")):
        return [unquote(urlsplit(address).path).lstrip("/")]
    # A bucket's key is not quoted, and may hold a question mark.
    return [address.partition("://")[2] or address]


class ListedImages:
    """A reader adds each image within `read_entries` or `reading`, and then calls `finish`."""

    def __init__(self, found: SetFiles, reading: ReadOptions) -> None:
        name = f"{found.name} ({found.only_split})" if found.only_split else found.name
        self.builder = SplitBuilder(name, reading.exif)
        self.builder.made_from += [*found.files, *found.made_from]
        self.by_picture: dict[str, ListedImage] = {}
        self._files = found.files
        self._root = found.root
        self._finders: dict[tuple[Path, str], ImageFinder] = {}
        self._left_out = 0

    @property
    def objects(self) -> list[Any]:
        """The objects of all images so far."""
        return [each for image in self.by_picture.values() for each in image.objects]

    def warn_of_no_classes(self) -> None:
        text = f'names no classes, so each is an "{ONLY_CLASS}".'
        self.builder.warn(self.builder.source, "", text)

    @contextmanager
    def reading(self, file: Path, place: str = "") -> Iterator[Entry]:
        """Notes a fault within the block as an error at that place, and goes on after the block."""
        try:
            yield Entry(file, place)
        except DataError as error:
            self.builder.note(error)
        except _FAULTS as error:
            self.builder.note(DataError(file, place, described(error)))

    def read_entries(
        self,
        entries_of: Callable[[Path], Iterable[tuple[Any, Any]]],
        noun: str,
        add: Callable[[Any, Entry], None],
    ) -> None:
        """Calls `add` on each entry of each file, and notes any fault at that entry's place.

        `entries_of` yields a file's entries with their numbers. `noun` names one, such as "line".
        """
        for file in self._files:
            with self.reading(file):
                for number, content in self.builder.until_hopeless(entries_of(file), file):
                    with self.reading(file, f"{noun} {number}") as entry:
                        add(content, entry)

    def add(
        self, entry: Entry, names: Sequence[str], objects: Sequence[Any], size: Size = (0, 0)
    ) -> None:
        """Adds an image that has one of these names. By default, its size is its header's."""
        check_count(len(objects), *entry)
        picture = self._finder(entry.file).find(*names)
        if not all(size):
            self.builder.made_from.append(picture)
            size = upright_size(picture)
        earlier = self.by_picture.get(picture)
        if not (earlier and earlier.objects):
            self.by_picture[picture] = ListedImage(entry, objects, size)
        elif objects and objects != earlier.objects:
            raise ValueError(_listed_twice(picture, entry, earlier.entry))

    def leave_out(self, entry: Entry, why: str) -> None:
        """Leaves out an image that nobody has labelled, which would be taught as background."""
        self._left_out += 1
        self.builder.warn(*entry, f"{why}, and is left out.", "image not labelled yet left out")

    def finish(self, shape_of: Callable[[Any, Size], Shape | Boxless]) -> Split:
        """`shape_of` takes an object and its image's size."""
        builder = self.builder
        entries: list[Entry] = []  # of each image

        def locate(image: int, number: int) -> tuple[str, str]:
            file, place = entries[image]
            return str(file), f"{place}, object {number}"

        shapes = ShapeCollector(builder, locate)
        # A new export may list the images in another order.
        for picture in sorted(self.by_picture, key=lambda path: path.split("/")[::-1]):
            entry, objects, size = self.by_picture[picture]
            with builder.noting_errors():
                image = builder.add_image(PureWindowsPath(picture).stem, picture, size)
                entries.append(entry)
                for number, each in enumerate(objects, 1):
                    with self.reading(entry.file, f"{entry.place}, object {number}"):
                        shapes.add(image, number, shape_of(each, builder.sizes[image]))
        for finder in self._finders.values():
            builder.made_from += finder.searched
        if self._left_out and not self.by_picture:
            text = "has no image whose labels are finished. Finish them, and export it again."
            builder.problems.append(Problem("error", builder.source, "", text))
        return shapes.finish()

    def _finder(self, file: Path) -> ImageFinder:
        split = split_word(file.stem)
        if (file.parent, split) not in self._finders:
            subfolders = (split, f"images/{split}", "", "images")
            self._finders[file.parent, split] = ImageFinder(file, subfolders, self._root)
        return self._finders[file.parent, split]


def _listed_twice(picture: str, entry: Entry, earlier: Entry) -> str:
    name = PureWindowsPath(picture).name
    if entry.file == earlier.file:
        return f"{name} has other objects in {earlier.place}. Keep one of the two."
    return f"{name} has other objects in {earlier.file}. Name one file with --data or --val."
