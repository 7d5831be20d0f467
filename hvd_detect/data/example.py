"""What every reader yields. A split keeps its examples in arrays, and makes each on demand."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hvd_detect.data.files.record_files import Record
from hvd_detect.data.outline_store import OutlineStore
from hvd_detect.data.outlines import Outline
from hvd_detect.data.problems import Problem

# A file's path, a record, or the encoded image itself.
Picture = Path | Record | bytes


class Tile(NamedTuple):
    """Where an example lies in its upright image."""

    x: int
    y: int
    whole_size: tuple[int, int]


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    """One image and its objects, in the image's own pixels."""

    id: str  # how a results file refers to it
    image: Picture
    size: tuple[int, int]  # height, width
    boxes: np.ndarray  # [objects, 4]
    labels: np.ndarray  # [objects], indices into the split's classes
    areas: np.ndarray  # [objects]
    crowd: np.ndarray  # [objects]
    difficult: np.ndarray  # [objects]
    outline_keys: np.ndarray  # [objects, 2]
    keypoints: np.ndarray  # [objects, keypoints, 3]: x, y, and 0 unmarked, 1 hidden or 2 visible
    outline_store: OutlineStore
    # Whether an EXIF rotation is ignored, where the size does not show if the labeller saw it.
    as_stored: bool = False
    tile: Tile | None = None

    @property
    def place(self) -> tuple[str, str]:
        """The file that holds the image, and where in it."""
        if isinstance(self.image, Record):
            return self.image.file, self.image.place
        return str(self.image) if isinstance(self.image, Path) else self.id, ""

    @property
    def name(self) -> str:
        return ", ".join(filter(None, self.place))

    @property
    def ignored(self) -> np.ndarray:
        """Regions that count neither as objects nor as background."""
        return self.crowd | self.difficult

    @property
    def whole(self) -> "Example":
        """The same objects, in the image that this may be a tile of."""
        if not self.tile:
            return self
        x, y, size = self.tile
        boxes, keypoints = self.boxes + np.array([x, y, x, y]), self.keypoints + np.array([x, y, 0])
        return replace(self, size=size, boxes=boxes, keypoints=keypoints, tile=None)

    def outlines(self) -> list[Outline | None]:
        """In the pixels of the `whole`."""
        return self.outline_store.get(self.outline_keys, self.whole.size, self.image)


class Objects(NamedTuple):
    """The objects of all images, in the images' order. The fields are an `Example`'s."""

    image: np.ndarray  # its index
    boxes: np.ndarray
    labels: np.ndarray
    areas: np.ndarray
    crowd: np.ndarray
    difficult: np.ndarray
    outline_keys: np.ndarray
    keypoints: np.ndarray

    @property
    def ignored(self) -> np.ndarray:
        return self.crowd | self.difficult

    def where(self, chosen: np.ndarray) -> "Objects":
        return Objects(*(column[chosen] for column in self))


class Examples:
    def __init__(
        self,
        ids: Sequence[str],
        images: Sequence[str | Record | bytes],
        sizes: np.ndarray,
        objects: Objects,
        outline_store: OutlineStore,
        as_stored: np.ndarray,
    ) -> None:
        """In `images`, a path is a `str`, which takes a third of the memory."""
        self.ids, self.images, self.sizes = ids, images, sizes
        self.objects, self.outline_store, self.as_stored = objects, outline_store, as_stored
        self._starts = np.searchsorted(objects.image, np.arange(len(ids) + 1))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> Example:
        rows, image = slice(*self._starts[index : index + 2]), self.images[index]
        _, boxes, labels, areas, crowd, difficult, keys, points = (x[rows] for x in self.objects)
        picture = Path(image) if isinstance(image, str) else image
        height, width = self.sizes[index].tolist()
        columns = boxes, labels, areas, crowd, difficult, keys, points
        rest = self.outline_store, bool(self.as_stored[index])
        return Example(self.ids[index], picture, (height, width), *columns, *rest)

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    @property
    def object_counts(self) -> np.ndarray:
        return np.diff(self._starts)

    def where(self, chosen: np.ndarray) -> "Examples":
        """chosen: [images], bool"""
        objects = self.objects.where(chosen[self.objects.image])
        objects = objects._replace(image=(chosen.cumsum() - 1)[objects.image])
        indices = np.flatnonzero(chosen).tolist()
        ids, images = [self.ids[i] for i in indices], [self.images[i] for i in indices]
        return Examples(
            ids, images, self.sizes[chosen], objects, self.outline_store, self.as_stored[chosen]
        )

    def with_objects(self, objects: Objects) -> "Examples":
        return Examples(
            self.ids, self.images, self.sizes, objects, self.outline_store, self.as_stored
        )

    def with_exif_ignored(self) -> "Examples":
        as_stored = np.ones(len(self), bool)
        return Examples(
            self.ids, self.images, self.sizes, self.objects, self.outline_store, as_stored
        )

    def without_outlines(self) -> "Examples":
        objects = self.objects._replace(outline_keys=np.zeros_like(self.objects.outline_keys))
        return Examples(self.ids, self.images, self.sizes, objects, OutlineStore(), self.as_stored)


class Skeleton(NamedTuple):
    """The keypoints of a dataset. The numbers count from 0."""

    names: tuple[str, ...] = ()
    edges: tuple[int, ...] = ()  # pairs, one after the other
    mirrored: tuple[int, ...] = ()  # what each becomes in a flip, where the files say so


class ExifSigns(NamedTuple):
    """The first image with an EXIF rotation of each kind, by what its annotated size shows."""

    ignored: str = ""
    applied: str = ""
    unclear: str = ""


@dataclass(frozen=True)
class Split:
    source: str
    examples: Examples
    classes: tuple[str, ...]
    # The file's own ids. Several may share a class, where they share its name.
    label_of_id: dict[str, int]
    # What the reader mended, and what it had to leave out.
    problems: tuple[Problem, ...] = ()
    # The files and folders whose change would change this.
    made_from: tuple[str, ...] = ()
    # Whether each image has a class in place of boxes: one object, which covers it.
    whole_images: bool = False
    # Classes without a box, which only stand above others.
    parents: tuple[str, ...] = ()
    exif_signs: ExifSigns = ExifSigns()
    skeleton: Skeleton = Skeleton()

    @property
    def class_counts(self) -> np.ndarray:
        return np.bincount(self.examples.objects.labels, minlength=len(self.classes))

    def noting(self, problems: Sequence[Problem]) -> "Split":
        return replace(self, problems=(*self.problems, *problems))

    def where(self, chosen: np.ndarray) -> "Split":
        return replace(self, examples=self.examples.where(chosen))
