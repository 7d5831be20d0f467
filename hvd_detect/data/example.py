"""What every reader yields."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

# Polygons as [x, y, x, y, ...] arrays, or a compressed COCO RLE.
Outline = list[np.ndarray] | dict[str, Any]


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    """One image and its objects, in the image's own pixels."""

    id: str  # how a results file refers to it
    image: Path | bytes
    size: tuple[int, int]  # height, width
    boxes: np.ndarray  # [objects, 4]
    labels: np.ndarray  # [objects], indices into the split's classes
    areas: np.ndarray  # [objects]
    crowd: np.ndarray  # [objects]
    difficult: np.ndarray  # [objects]
    outlines: tuple[Outline | None, ...]

    @property
    def name(self) -> str:
        return str(self.image) if isinstance(self.image, Path) else self.id

    @property
    def ignored(self) -> np.ndarray:
        """Regions that count neither as objects nor as background."""
        return self.crowd | self.difficult


@dataclass(frozen=True)
class Split:
    source: str
    examples: list[Example]
    classes: tuple[str, ...]
    # The file's own ids. Several may share a class, where they share its name.
    label_of_id: dict[str, int]
    # What the reader put right, and how often.
    mended: Counter[str] = field(default_factory=Counter)
    # Masks that could not be read. They are errors only where masks are used.
    mask_faults: tuple[str, ...] = ()


class Annotation(NamedTuple):
    box: Sequence[float]
    label: int
    area: float | None = None
    crowd: bool = False
    difficult: bool = False
    outline: Outline | None = None


def make_example(
    id: str,
    image: Path | bytes,
    size: tuple[int, int],
    annotations: Sequence[Annotation],
    mended: Counter[str],
) -> Example:
    """Puts corners in order, clips boxes and drops empty ones, counting each in `mended`."""
    given = np.array([each.box for each in annotations], np.float64).reshape(-1, 2, 2)
    ordered = np.sort(given, axis=1)
    clipped = ordered.clip(0, size[::-1])
    areas = (clipped[:, 1] - clipped[:, 0]).prod(axis=1)
    keep = areas > 0
    mended += {
        "with swapped corners put in order": int((given != ordered).any((1, 2)).sum()),
        "clipped to the image": int((abs(clipped - ordered) > 1)[keep].any((1, 2)).sum()),
        "with no area dropped": int((~keep).sum()),
    }
    kept = [each for each, wanted in zip(annotations, keep, strict=True) if wanted]
    return Example(
        id,
        image,
        size,
        boxes=clipped[keep].reshape(-1, 4),
        labels=np.array([each.label for each in kept], np.int32),
        areas=np.array([each.area or area for each, area in zip(kept, areas[keep], strict=True)]),
        crowd=np.array([each.crowd for each in kept], bool),
        difficult=np.array([each.difficult for each in kept], bool),
        outlines=tuple(each.outline for each in kept),
    )
