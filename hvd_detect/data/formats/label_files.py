"""What the formats with a label file for each image share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from hvd_detect.data.discovery.image_files import image_stem
from hvd_detect.data.example import Split
from hvd_detect.data.files.json_files import ENTRY_FAULTS, described
from hvd_detect.data.files.text_files import read_lines
from hvd_detect.data.formats.builder import SplitBuilder, check_count
from hvd_detect.data.formats.drawn_shapes import Boxless, NamedObjects, Shape, Size
from hvd_detect.data.formats.reading import ReadOptions
from hvd_detect.data.images import upright_size
from hvd_detect.data.problems import DataError, Problem


@dataclass(frozen=True, repr=False)
class LabelFiles:
    """The label files of one split."""

    name: str
    root: Path
    files: Sequence[Path]
    # From a label file, and the image's name if it gives one. Raises DataError if that is unclear.
    image_for: Callable[[Path, str], Path | None]
    made_from: Sequence[Path]
    problems: Sequence[Problem] = ()
    unlabelled: Sequence[Path] = ()  # images of the split without a label file

    def __repr__(self) -> str:
        return repr((self.name, self.root))

    def builder(self, reading: ReadOptions) -> SplitBuilder:
        builder = SplitBuilder(self.name, reading.exif)
        builder.made_from += [*self.made_from, *self.files]
        builder.problems += self.problems
        return builder


class Format(NamedTuple):
    name: str  # as in data.format
    suffix: str
    # From a label file and the start of its text.
    recognises: Callable[[Path, str], object]
    read: Callable[[LabelFiles, ReadOptions], Split]


class Parsed(NamedTuple):
    """A label file's content."""

    entries: Sequence[tuple[int, Any]]  # each with its number
    size: Size = (0, 0)  # if it is given
    image_name: str = ""


def as_lines(file: Path) -> Parsed:
    return Parsed(read_lines(file))


def read_label_files(
    parse: Callable[[Path], Parsed],
    figure_of: Callable[[Any, Size], Shape | Boxless | None],
    entry_word: str,
    given: LabelFiles,
    reading: ReadOptions,
    joins_copies: bool = False,
) -> Split:
    """`figure_of` takes an entry and its image's size. `entry_word` is what an error calls it.

    With `joins_copies`, label files of one name describe one photograph.
    """
    builder, image_of_stem = given.builder(reading), dict[str, int]()
    origins: list[tuple[Path, int]] = []
    objects = NamedObjects(
        builder, lambda _, n: (str(origins[n][0]), f"{entry_word} {origins[n][1]}")
    )
    for file in given.files:
        with builder.noting_errors():
            try:
                entries, size, image_name = parse(file)
            except ENTRY_FAULTS as error:
                raise DataError(file, "", described(error)) from error
            check_count(len(entries), file)
            stem = image_stem(file)
            if not (picture := given.image_for(file, image_name)):
                text = f"no image named {stem} is found for it. Add the image, or remove this file."
                raise DataError(file, "", text)
            if not all(size):
                builder.made_from.append(picture)
                size = upright_size(picture)
            if not (joins_copies and stem in image_of_stem):
                image_of_stem[stem] = builder.add_image(stem, str(picture), size)
            image = image_of_stem[stem]
            for number, entry in entries:
                try:
                    if figure := figure_of(entry, builder.sizes[image]):
                        origins.append((file, number))
                        objects.add(image, len(origins) - 1, figure)
                except ENTRY_FAULTS as error:
                    place = f"{entry_word} {number}"
                    builder.problems.append(Problem("error", str(file), place, described(error)))
    return objects.finish()
