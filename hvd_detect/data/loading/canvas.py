"""The size that each image is resized to, and the few padded shapes that batches take."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from hvd_detect.config.schema import DataConfig

Size = tuple[int, int]  # height and width

# A canvas's sides are multiples of this.
_MULTIPLE = 16
_SIZES_SAMPLED = 1000
# Each canvas costs a compilation, so a further one must save this fraction of all pixels.
_LEAST_SAVING = 0.02


def fitted_size(size: Size, config: DataConfig) -> Size:
    """The size to which an image of this size is resized."""
    short_side = config.short_side or config.size
    if config.stretch:
        return short_side, config.size
    height, width = size
    scale = min(config.size / max(size), short_side / min(size))
    return max(1, round(height * scale)), max(1, round(width * scale))


def usual_canvas(sizes: np.ndarray, config: DataConfig) -> Size:
    """A canvas that, as it is or on its side, holds nine in ten images. sizes: [images, 2].

    It is tall if most of the images are, and wide otherwise.
    """
    sample = sizes[:: 1 + len(sizes) // _SIZES_SAMPLED].tolist()
    fitted = _canvas_sides(np.array([fitted_size(size, config) for size in sample]), config)
    short = int(np.percentile(fitted.min(axis=1), 90, method="higher"))
    long = int(fitted.max())
    heights, widths = fitted.T
    is_mostly_tall = np.mean(heights > widths) > 0.5
    return (long, short) if is_mostly_tall else (short, long)


def serving_canvases(config: DataConfig, usual: Size | None) -> list[Size]:
    """The canvases of a served model, the `usual` one first. Any image fits one of them."""
    if config.stretch:
        return [fitted_size((1, 1), config)]
    largest_sides = np.array([config.short_side or config.size, config.size])
    short, long = _canvas_sides(largest_sides, config).tolist()
    canvases = [(short, long), (long, short)]
    if usual is not None:
        # Only the usual canvas's aspect ratio is kept, since data.size may have changed.
        scaled_short = np.array(min(usual) * long // max(usual))
        usual_short = min(int(_canvas_sides(scaled_short, config)), short)
        wide = (usual_short, long)
        tall = (long, usual_short)
        height, width = usual
        canvases = [wide, tall, *canvases] if height <= width else [tall, wide, *canvases]
    return list(dict.fromkeys(canvases))


class Canvases:
    """Sorts images into aspect-ratio buckets, each of which has one canvas.

    fitted: [images, 2], the size to which each image is resized.
    bucket_of: [images], each image's bucket.
    buckets: each bucket's canvas.
    """

    def __init__(self, sizes: np.ndarray, config: DataConfig, given: Sequence[Size] = ()) -> None:
        """sizes: [images, 2]. If canvases are `given`, each image gets the first that holds it."""
        self.fitted = np.array([fitted_size(size, config) for size in sizes.tolist()])
        if given:
            holds = (self.fitted[:, None] <= np.array(given)).all(axis=2)
            padded = [given[first] for first in holds.argmax(axis=1)]
            groups = [[canvas] for canvas in dict.fromkeys(padded)]
        else:
            padded = [(h, w) for h, w in _canvas_sides(self.fitted, config).tolist()]
            # The groups run from wide to tall, so that neighbours share a canvas cheaply.
            groups = _group_by_aspect(Counter(padded), config.buckets)
        bucket_of_shape = {shape: bucket for bucket, group in enumerate(groups) for shape in group}
        self.bucket_of = np.array([bucket_of_shape[shape] for shape in padded])
        self.buckets = [_covering_size(group) for group in groups]
        canvases = {*self.buckets, _covering_size(padded)}
        self._by_area = sorted(canvases, key=lambda canvas: (math.prod(canvas), canvas))

    def for_step(self, indices: Sequence[int] | np.ndarray) -> Size:
        """The smallest canvas that holds all of these examples."""
        height, width = self.fitted[indices].max(axis=0)
        return next((h, w) for h, w in self._by_area if h >= height and w >= width)


def _canvas_sides(sides: np.ndarray, config: DataConfig) -> np.ndarray:
    """The sides of the smallest allowed canvases for resized images with these sides."""
    if config.resize.square:
        return np.full_like(sides, config.size)
    if config.stretch:
        return sides
    return (sides + _MULTIPLE - 1) // _MULTIPLE * _MULTIPLE


def _covering_size(shapes: Sequence[Size]) -> Size:
    return max(height for height, _ in shapes), max(width for _, width in shapes)


def _group_by_aspect(counts: Counter[Size], most_groups: int) -> list[list[Size]]:
    """Sorts shapes by aspect ratio, and cuts them into the groups that need the fewest pixels.

    `counts` holds each shape's number of images. The cuts are found by dynamic programming.
    """
    shapes = sorted(counts, key=lambda shape: (shape[0] / shape[1], shape))
    sides = np.array(shapes)
    images = np.array([counts[shape] for shape in shapes])
    # pixels[start, end] is what the images of shapes[start:end] cost on one canvas.
    pixels = np.full((len(shapes) + 1, len(shapes) + 1), np.inf)
    for start in range(len(shapes)):
        areas = np.maximum.accumulate(sides[start:]).prod(axis=1)
        pixels[start, start + 1 :] = areas * images[start:].cumsum()

    # least_pixels[end] is the least that shapes[:end] can cost, and starts[end] says where its
    # groups then start. There is one group at first, and each round allows one more.
    least_pixels = pixels[0]
    starts = [[0] for _ in pixels]
    chosen_starts = starts[-1]
    chosen_pixels = least_pixels[-1]
    for _ in range(most_groups - 1):
        totals = least_pixels[:, None] + pixels
        least_pixels = totals.min(axis=0)
        starts = [[*starts[cut], cut] for cut in totals.argmin(axis=0)]
        if least_pixels[-1] < chosen_pixels * (1 - _LEAST_SAVING):
            chosen_starts = starts[-1]
            chosen_pixels = least_pixels[-1]
    return [shapes[start:end] for start, end in pairwise([*chosen_starts, len(shapes)])]
