"""Checks the objects that a reader has found, and mends what has only one right reading."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from hvd_detect.data.outlines import NO_OUTLINE, TOO_LONG, OutlineStore
from hvd_detect.data.problems import Problem
from hvd_detect.system.limits import MOST_BOXES, MOST_OUTLINE, MOST_REACH

TOO_MANY_BOXES = f"its image has more than the limit of {MOST_BOXES:,} boxes. Cut it into tiles."

# From an image's index and an object's number, to the object's file and its place there.
Locator = Callable[[int, int], tuple[str, str]]

# So many boxes with one fault show that the whole set was written in a wrong way.
_FEWEST_FOR_A_PATTERN = 3


class GivenObjects(NamedTuple):
    """A split's objects as their files give them, in the order of their images."""

    image: np.ndarray  # [objects], the index of each one's image
    numbers: np.ndarray  # [objects], for the `Locator`
    labels: np.ndarray  # [objects]
    boxes: np.ndarray  # [objects, 4]
    areas: np.ndarray  # [objects], 0 where none is given
    crowd: np.ndarray  # [objects]
    difficult: np.ndarray  # [objects]
    outline_keys: np.ndarray  # [objects, 2]


class Repairs:
    """The checks of one split. Each adds to `problems`, with the places of the objects."""

    def __init__(self, given: GivenObjects, image_sizes: np.ndarray, locate: Locator) -> None:
        """image_sizes: [images, 2], each a height and a width."""
        self._given = given
        self._sizes = image_sizes[given.image]  # [objects, 2]
        self._locate = locate
        self.problems: list[Problem] = []

    def mended_boxes(self, whole_images: bool) -> tuple[np.ndarray, np.ndarray]:
        """Puts the corners in order and clips them. Returns boxes [objects, 4] and areas [objects].

        A box that is to be dropped has an area of 0.
        """
        given = self._given.boxes
        low = np.minimum(given[:, :2], given[:, 2:])
        high = np.maximum(given[:, :2], given[:, 2:])
        ordered = np.concatenate([low, high], axis=1)
        heights, widths = self._sizes.T
        limits = np.stack([widths, heights, widths, heights], axis=1)
        clipped = ordered.clip(0, limits)
        areas = _sides(clipped).prod(axis=1)
        excess = abs(clipped - ordered)
        is_empty = (low == high).any(axis=1)

        self._warn_of("with swapped corners put in order", (given != ordered).any(axis=1))
        self._warn_of("clipped to the image", (excess > 1).any(axis=1) & (areas > 0))
        self._warn_of("with no area dropped", is_empty)
        self._warn_of("outside the image dropped", (areas <= 0) & ~is_empty)
        if not whole_images:
            self._note_fractions((ordered <= 1).all(axis=1) & (areas > 0))
        self._note_boxes_far_outside((excess > limits / 10).any(axis=1))
        return clipped, areas

    def check_counts(self) -> None:
        """Notes the first object that is beyond the limit for one image."""
        image = self._given.image
        is_beyond = image[MOST_BOXES:] == image[:-MOST_BOXES]
        if is_beyond.any():
            self._note("error", MOST_BOXES + int(is_beyond.argmax()), TOO_MANY_BOXES)

    def drop_stray_outlines(self, outlines: OutlineStore, boxes: np.ndarray) -> None:
        """Clears the keys of polygons that are far from their `boxes` [objects, 4], or too long.

        Drawing one takes time and memory for all of its length, inside the image or not.
        """
        keys = self._given.outline_keys
        reach, length = outlines.extents(keys)
        is_in_fractions = (reach <= 1) & (boxes[:, 2:].min(axis=1) > 2)
        is_far_outside = reach > MOST_REACH * self._sizes.max(axis=1)
        for row in np.flatnonzero(is_in_fractions | is_far_outside):
            text = f"its polygon reaches {reach[row]:g}, nowhere near its box. Give it in pixels."
            self._note("mask", row, text)
            keys[row] = NO_OUTLINE
        for row in np.flatnonzero((length > MOST_OUTLINE) & keys.any(axis=1)):
            self._note("mask", row, f"{TOO_LONG}. Simplify it.")
            keys[row] = NO_OUTLINE

    def check_keypoints(self, keypoints: np.ndarray, boxes: np.ndarray) -> None:
        """keypoints: [objects, keypoints, 3]; boxes: [objects, 4]."""
        points = keypoints[..., :2]
        is_marked = keypoints[..., 2] > 0
        before_box = boxes[:, None, :2] - points
        after_box = points - boxes[:, None, 2:]
        distances = np.maximum(before_box, after_box).max(axis=2, initial=0)
        longer_sides = _sides(boxes).max(axis=1)
        is_far = distances > longer_sides[:, None] / 2
        all_are_far = is_marked.any(axis=1) & (is_far | ~is_marked).all(axis=1)
        for row in np.flatnonzero(all_are_far):
            text = "its keypoints all lie far from its box. Check their units, and x against y."
            self._note("warning", row, text, kind="box far from its keypoints")

    def repeats(self, are_kept: bool) -> np.ndarray:
        """Returns the rows that repeat an earlier object of their image, and warns of each."""
        given = self._given
        # Only the rows that agree in this one number are compared in full, which is slow.
        digests = given.image + np.arctan(given.boxes / 1000) @ [0.11, 0.07, 0.05, 0.03]
        _, groups, counts = np.unique(digests, return_inverse=True, return_counts=True)
        rows = np.flatnonzero(counts[groups] > 1)
        compared = given.image, given.labels, given.crowd, given.difficult, given.boxes, given.areas
        facts = np.column_stack([column[rows] for column in compared])
        _, first_of_each = np.unique(facts, axis=0, return_index=True)
        rows = np.delete(rows, first_of_each)
        # Two objects with masks may share a box. Only their areas can show that they are one.
        has_area = given.areas[rows] != 0
        has_mask = given.outline_keys[rows].any(axis=1)
        rows = rows[has_area | ~has_mask]
        effect = "kept" if are_kept else "dropped"
        for row in rows:
            text = f"repeats an earlier box, and is {effect}."
            self._note("warning", row, text, kind=f"box repeated and {effect}")
        return rows

    def _warn_of(self, repair: str, is_affected: np.ndarray) -> None:
        for row in np.flatnonzero(is_affected):
            corners = ", ".join(f"{value:g}" for value in self._given.boxes[row])
            self._note("warning", row, f"box {repair}: [{corners}]", kind=f"box {repair}")

    def _note_fractions(self, is_in_first_pixel: np.ndarray) -> None:
        rows = np.flatnonzero(is_in_first_pixel)
        is_pattern = len(rows) >= _FEWEST_FOR_A_PATTERN
        text = (
            "the box lies within the first pixel: these look like fractions, where pixels "
            "belong. Multiply them by the image's width and height."
        )
        for row in rows:
            self._note("error" if is_pattern else "warning", row, text)

    def _note_boxes_far_outside(self, is_far_outside: np.ndarray) -> None:
        rows = np.flatnonzero(is_far_outside)
        total = len(is_far_outside)
        if len(rows) >= _FEWEST_FOR_A_PATTERN and len(rows) > total / 2:
            text = (
                f"{len(rows)} of {total} boxes, this one first, reach far outside their image. "
                "Check that x and y are not swapped, that corners are not given for a width and "
                "height, and that the images were not resized."
            )
            self._note("error", rows[0], text)

    def _note(
        self,
        severity: Literal["error", "warning", "mask"],
        row: int | np.integer,
        text: str,
        kind: str = "",
    ) -> None:
        file, place = self._locate(int(self._given.image[row]), int(self._given.numbers[row]))
        self.problems.append(Problem(severity, file, place, text, kind))


def _sides(boxes: np.ndarray) -> np.ndarray:
    """boxes: [objects, 4]. Returns [objects, 2], each a width and a height."""
    return boxes[:, 2:] - boxes[:, :2]
