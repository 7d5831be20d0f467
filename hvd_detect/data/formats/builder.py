"""Collects what a reader finds, mends what has one right reading, and makes a `Split`."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import numpy as np

from hvd_detect.data.example import Examples, Objects, Skeleton, Split
from hvd_detect.data.files.record_files import Record
from hvd_detect.data.files.text_files import as_unicode
from hvd_detect.data.images import header_size, upright_size
from hvd_detect.data.outline_store import NO_OUTLINE, Key, OutlineStore
from hvd_detect.data.outlines import TOO_LONG
from hvd_detect.data.problems import DataError, Problem
from hvd_detect.system.limits import (
    MOST_BOXES,
    MOST_ERRORS,
    MOST_KEYPOINTS,
    MOST_OUTLINE,
    MOST_PIXELS,
    MOST_REACH,
)

# From an image's index and a box's number as given, to its file and its place there.
Locator = Callable[[int, int], tuple[str, str]]
_Placer = Callable[[int | np.integer], tuple[str, str]]
_Entry = TypeVar("_Entry")

_FEWEST_FOR_A_PATTERN = 3
_READERS = 8
_TOO_MANY = f"its image has more than the limit of {MOST_BOXES:,} boxes. Cut it into tiles."


def check_count(objects: int, file: Path, place: str = "") -> None:
    """Refuses an image's objects before they are read, where their number is known."""
    if objects > MOST_BOXES:
        raise DataError(file, place, _TOO_MANY)


class SplitBuilder:
    def __init__(self, source: str | Path, exif: str = "auto") -> None:
        self.source, self.outlines, self._exif = str(source), OutlineStore(), exif
        self.problems: list[Problem] = []
        self._noted_errors = 0
        self.made_from: list[str | Path] = []
        self.whole_images = False
        # COCO's scores count a repeated box twice, and ours must match them.
        self.keeps_repeats = False
        self.sizes: list[tuple[int, int]] = []
        self._ids: dict[str, None] = {}
        self._images: list[str | Record | bytes] = []
        self._reals, self._wholes = array("d"), array("q")
        self.skeleton = Skeleton()
        # Of each marked keypoint: its box's row and its number; its x, y and visibility.
        self._marked, self._marks = array("q"), array("f")

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        """Records an entry's error and goes on, so that one faulty entry does not hide the next."""
        try:
            yield
        except DataError as error:
            self.note(error)

    def note(self, error: DataError) -> None:
        self.problems.append(error.problem)
        self._noted_errors += 1

    def until_hopeless(self, entries: Iterable[_Entry], file: Path) -> Iterator[_Entry]:
        """One file's entries. Millions of faulty ones would take minutes, and tell nothing new."""
        for entry in entries:
            if self._noted_errors >= MOST_ERRORS:
                text = f"was read no further than its first {MOST_ERRORS:,} errors. Mend those."
                self.problems.append(Problem("error", str(file), "", text))
                return
            yield entry

    def add_image(self, id: str, image: str | Record | bytes, size: tuple[int, int]) -> int:
        """Adds an image, and returns its index."""
        if size[0] * size[1] > MOST_PIXELS:
            where = (image.file, image.place) if isinstance(image, Record) else (image, "")
            raise DataError(
                *where,
                f"its annotated size, {size[1]} x {size[0]}, is above the limit of "
                f"{MOST_PIXELS // 10**6} megapixels. Correct it, or cut the image into tiles.",
            )
        if self._exif != "auto" and not isinstance(image, bytes):
            # The checks tell of an image that cannot be read.
            with suppress(DataError):
                seen = header_size(image, is_turned=self._exif == "apply")
                size = seen if seen == size[::-1] else size
        while id in self._ids:
            id = f"{id}-{len(self._ids)}"
        self._ids[id] = None
        self._images.append(image)
        self.sizes.append(size)
        return len(self._images) - 1

    def add_unannotated(self, files: Mapping[str, Path]) -> list[int]:
        """Adds files by id, with their headers' sizes. Returns the indices of the images."""
        added = []
        # On network storage, each header is a round trip.
        with ThreadPoolExecutor(_READERS) as pool:
            for id, size in [(id, pool.submit(upright_size, file)) for id, file in files.items()]:
                with self.noting_errors():
                    added.append(self.add_image(id, str(files[id]), size.result()))
        return added

    def add_box(
        self,
        image: int,
        number: int,
        box: Sequence[float],
        label: int,
        area: float = 0.0,
        crowd: bool = False,
        difficult: bool = False,
        outline: Key = NO_OUTLINE,
    ) -> None:
        """Adds an object. `number` is for the locator, and `area` is by default the box's."""
        self._reals.extend((*box, area))
        self._wholes.extend((image, number, label, crowd, difficult, *outline))

    def add_keypoints(
        self, names: Sequence[str], values: Sequence[float], place: tuple[str, str]
    ) -> None:
        """To the last box. values: x, y and visibility for each name in turn."""
        if fault := _keypoint_fault(max(len(names), len(self.skeleton.names)), len(names), values):
            self.problems.append(Problem("keypoint", *place, fault))
            return
        points = np.reshape(values, (-1, 3))
        marked = np.flatnonzero(points[:, 2])
        numbers, row = self.keypoint_numbers(names), len(self._reals) // 5 - 1
        self._marked.extend(x for each in marked.tolist() for x in (row, numbers[each]))
        self._marks.extend(points[marked].ravel().tolist())

    def keypoint_numbers(self, names: Sequence[str]) -> list[int]:
        """Classes may have different keypoints. The split has them all."""
        known = {name: n for n, name in enumerate(dict.fromkeys([*self.skeleton.names, *names]))}
        self.skeleton = self.skeleton._replace(names=tuple(known))
        return [known[name] for name in names]

    def add_class(self, image: int, label: int) -> None:
        self.whole_images = True
        self.add_box(image, 1, (0, 0, *self.sizes[image][::-1]), label)

    def finish(
        self, classes: Sequence[str], label_of_id: Mapping[str, int], locate: Locator
    ) -> Split:
        reals, wholes = np.reshape(self._reals, (-1, 5)), np.reshape(self._wholes, (-1, 7))
        order = np.argsort(wholes[:, 0], kind="stable")
        reals, wholes = reals[order], wholes[order]
        image, numbers, labels, crowd, difficult = wholes[:, :5].T
        sizes = np.array(self.sizes, np.int32).reshape(-1, 2)

        def place(row: int | np.integer) -> tuple[str, str]:
            return locate(int(image[row]), int(numbers[row]))

        boxes, areas = self._mend(reals[:, :4].reshape(-1, 2, 2), sizes[image, ::-1], place)
        for row in np.flatnonzero(image[MOST_BOXES:] == image[:-MOST_BOXES])[:1]:
            self.problems.append(Problem("error", *place(row + MOST_BOXES), _TOO_MANY))
        self.outlines.pack()
        self._drop_stray_outlines(wholes[:, 5:], boxes, sizes[image], place)
        keypoints = self._keypoints(order, boxes, place)
        areas[self._repeats(wholes, reals, place)] = 0
        objects = Objects(
            image.astype(np.int32),
            boxes.reshape(-1, 4),
            labels.astype(np.int32),
            np.where(reals[:, 4] != 0, reals[:, 4], areas),
            crowd != 0,
            difficult != 0,
            wholes[:, 5:].astype(np.int32),
            keypoints,
        ).where(areas > 0)
        as_stored = np.full(len(sizes), self._exif == "ignore")
        examples = Examples(list(self._ids), self._images, sizes, objects, self.outlines, as_stored)
        found = tuple(self.problems), tuple(map(str, self.made_from)), self.whole_images
        return Split(
            self.source,
            examples,
            tuple(map(as_unicode, classes)),
            dict(label_of_id),
            *found,
            skeleton=self.skeleton,
        )

    def finish_by_name(
        self,
        label_of_name: Mapping[str, int],
        locate: Locator,
        id_of_name: Mapping[str, str] | None = None,
    ) -> Split:
        """The classes are put in alphabetical order. Without ids, they count from 1."""
        classes = sorted(label_of_name)
        labels = np.frombuffer(self._wholes, np.int64)[2::7]
        labels[:] = np.argsort([label_of_name[name] for name in classes])[labels]
        ids = {id_of_name[x] if id_of_name else str(n + 1): n for n, x in enumerate(classes)}
        return self.finish(classes, ids, locate)

    def _keypoints(self, order: np.ndarray, boxes: np.ndarray, place: _Placer) -> np.ndarray:
        keypoints = np.zeros((len(order), len(self.skeleton.names), 3), np.float32)
        keypoints[tuple(np.reshape(self._marked, (-1, 2)).T)] = np.reshape(self._marks, (-1, 3))
        keypoints = keypoints[order]
        is_marked, reach = keypoints[..., 2] > 0, (boxes[:, 1] - boxes[:, 0]).max(axis=1)
        beyond = np.maximum(boxes[:, :1] - keypoints[..., :2], keypoints[..., :2] - boxes[:, 1:])
        is_stray = is_marked & (beyond.max(axis=2, initial=0) > reach[:, None] / 2)
        for row in np.flatnonzero(is_marked.any(axis=1) & (is_stray == is_marked).all(axis=1)):
            text = "its keypoints all lie far from its box. Check their units, and x against y."
            self.problems.append(
                Problem("warning", *place(row), text, "box far from its keypoints")
            )
        return keypoints

    def _drop_stray_outlines(
        self, keys: np.ndarray, boxes: np.ndarray, sizes: np.ndarray, place: _Placer
    ) -> None:
        """Drawing one takes time and memory for all of its length, inside the image or not."""
        reach, length = self.outlines.extents(keys)
        in_fractions = (reach <= 1) & (boxes[:, 1].min(axis=1) > 2)
        for row in np.flatnonzero(in_fractions | (reach > MOST_REACH * sizes.max(axis=1))):
            text = f"its polygon reaches {reach[row]:g}, nowhere near its box. Give it in pixels."
            self.problems.append(Problem("mask", *place(row), text))
            keys[row] = NO_OUTLINE
        for row in np.flatnonzero((length > MOST_OUTLINE) & keys.any(axis=1)):
            self.problems.append(Problem("mask", *place(row), f"{TOO_LONG}. Simplify it."))
            keys[row] = NO_OUTLINE

    def _repeats(self, wholes: np.ndarray, reals: np.ndarray, place: _Placer) -> np.ndarray:
        """The rows to drop: those that say what an earlier one says of the same image."""
        # Only rows that agree in this one number are compared in full.
        digest = wholes[:, 0] + np.arctan(reals[:, :4] / 1000) @ [0.11, 0.07, 0.05, 0.03]
        _, group, counts = np.unique(digest, return_inverse=True, return_counts=True)
        rows = np.flatnonzero(counts[group] > 1)
        facts = np.column_stack([wholes[rows][:, [0, 2, 3, 4]], reals[rows]])
        rows = np.delete(rows, np.unique(facts, axis=0, return_index=True)[1])
        # With masks, two objects may share a box.
        rows = rows[(reals[rows, 4] != 0) | ~wholes[rows, 5:].any(axis=1)]
        effect = "kept" if self.keeps_repeats else "dropped"
        text, kind = f"repeats an earlier box, and is {effect}.", f"box repeated and {effect}"
        self.problems += [Problem("warning", *place(row), text, kind) for row in rows]
        return rows[:0] if self.keeps_repeats else rows

    def _mend(
        self,
        given: np.ndarray,
        corner: np.ndarray,
        place: _Placer,
    ) -> tuple[np.ndarray, np.ndarray]:
        """given: [boxes, 2, 2]; corner: [boxes, 2], their images' widths and heights."""
        ordered = np.stack(
            [np.minimum(*given.swapaxes(0, 1)), np.maximum(*given.swapaxes(0, 1))], 1
        )
        clipped = ordered.clip(0, corner[:, None])
        areas = (clipped[:, 1] - clipped[:, 0]).prod(axis=1)
        excess, empty = abs(clipped - ordered), (ordered[:, 0] == ordered[:, 1]).any(axis=1)
        mended = {
            "with swapped corners put in order": (given != ordered).any((1, 2)),
            "clipped to the image": (excess > 1).any((1, 2)) & (areas > 0),
            "with no area dropped": empty,
            "outside the image dropped": (areas <= 0) & ~empty,
        }
        for what, rows in mended.items():
            for row in np.flatnonzero(rows):
                text = f"box {what}: [{', '.join(f'{each:g}' for each in given[row].ravel())}]"
                self.problems.append(Problem("warning", *place(row), text, f"box {what}"))

        tiny = (ordered <= 1).all((1, 2)) & ~empty & (areas > 0) & (not self.whole_images)
        far_out = (excess > corner[:, None] / 10).any((1, 2))
        is_pattern = tiny.sum() >= _FEWEST_FOR_A_PATTERN
        for row in np.flatnonzero(tiny):
            text = (
                "the box lies within the first pixel: these look like fractions, where pixels "
                "belong. Multiply them by the image's width and height."
            )
            self.problems.append(Problem("error" if is_pattern else "warning", *place(row), text))
        if (count := far_out.sum()) >= _FEWEST_FOR_A_PATTERN and count > len(far_out) / 2:
            text = (
                f"{count} of {len(far_out)} boxes, this one first, reach far outside their image. "
                "Check that x and y are not swapped, that corners are not given for a width and "
                "height, and that the images were not resized."
            )
            self.problems.append(Problem("error", *place(int(far_out.argmax())), text))
        return clipped, areas


def _keypoint_fault(known: int, count: int, values: Sequence[float]) -> str | None:
    if known > MOST_KEYPOINTS:
        return f"has more than the limit of {MOST_KEYPOINTS} keypoints. Leave some out."
    if len(values) != 3 * count:
        return f"has {len(values)} numbers for {count} keypoints. Give x, y and 0 to 2 for each."
    points = np.reshape(values, (-1, 3))
    if np.isin(points[:, 2], (0, 1, 2)).all() and (abs(points[points[:, 2] > 0]) < 1e7).all():
        return None
    return "a keypoint is not x, y and a visibility of 0, 1 or 2. Correct it."
