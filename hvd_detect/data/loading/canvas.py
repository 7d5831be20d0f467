"""The size that each image is resized to, and the few padded shapes that batches take."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from hvd_detect.config.schema import DataConfig

Size = tuple[int, int]

_MULTIPLE = 16
_SIZES_SAMPLED = 1000
# Each canvas costs a compilation, so a further one must save this fraction of all pixels.
_LEAST_SAVING = 0.02


def fitted_size(size: Size, config: DataConfig) -> Size:
    if config.stretch:
        return config.short_side or config.size, config.size
    scale = min(config.size / max(size), (config.short_side or config.size) / min(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def usual_canvas(sizes: np.ndarray, config: DataConfig) -> Size:
    """A canvas that holds nine in ten of these images, if the odd ones are turned."""
    sample = sizes[:: 1 + len(sizes) // _SIZES_SAMPLED].tolist()
    fitted = _rounded_up(np.array([fitted_size(size, config) for size in sample]), config)
    short, long = int(np.percentile(fitted.min(axis=1), 90, method="higher")), int(fitted.max())
    return (long, short) if np.mean(fitted[:, 0] > fitted[:, 1]) > 0.5 else (short, long)


def serving_canvases(config: DataConfig, usual: Size | None) -> list[Size]:
    """The canvases of a served model, the `usual` one first. Any image fits one of them."""
    if config.stretch:
        return [fitted_size((1, 1), config)]
    short, long = _rounded_up(
        np.array([config.short_side or config.size, config.size]), config
    ).tolist()
    for_any = [(short, long), (long, short)]
    if usual is None:
        return list(dict.fromkeys(for_any))
    # data.size may have been changed since.
    usual_short = min(int(_rounded_up(np.array(min(usual) * long // max(usual)), config)), short)
    first = (usual_short, long) if usual[0] <= usual[1] else (long, usual_short)
    return list(dict.fromkeys([first, first[::-1], *for_any]))


class Canvases:
    """Aspect-ratio buckets for images of these sizes."""

    def __init__(self, sizes: np.ndarray, config: DataConfig, given: Sequence[Size] = ()) -> None:
        """With canvases `given`, an image's bucket is the first that holds it."""
        self.fitted = np.array([fitted_size(size, config) for size in sizes.tolist()])
        padded = [(h, w) for h, w in _rounded_up(self.fitted, config).tolist()]
        if given:
            holds = (self.fitted[:, None] <= np.array(given)).all(axis=2)
            padded = [given[first] for first in holds.argmax(axis=1)]
        counts = Counter(padded)
        groups = [[each] for each in counts] if given else _group_by_aspect(counts, config.buckets)
        bucket_of_shape = {shape: bucket for bucket, group in enumerate(groups) for shape in group}
        # Numbered from wide to tall, so that neighbours share a canvas cheaply.
        self.bucket_of = np.array([bucket_of_shape[shape] for shape in padded])
        self.buckets = [_cover(group) for group in groups]
        self._by_area = sorted({*self.buckets, _cover(padded)}, key=lambda s: (s[0] * s[1], s))

    def for_step(self, indices: Sequence[int] | np.ndarray) -> Size:
        """The smallest canvas that holds all of these examples."""
        height, width = self.fitted[indices].max(axis=0)
        return next(size for size in self._by_area if size[0] >= height and size[1] >= width)


def _rounded_up(sides: np.ndarray, config: DataConfig) -> np.ndarray:
    if config.resize.square:
        return np.full_like(sides, config.size)
    return sides if config.stretch else -(-sides // _MULTIPLE) * _MULTIPLE


def _cover(shapes: Sequence[Size]) -> Size:
    return max(height for height, _ in shapes), max(width for _, width in shapes)


def _group_by_aspect(counts: Counter[Size], most: int) -> list[list[Size]]:
    """Cut the shapes, in order of aspect, into the runs that need the fewest pixels."""
    shapes = sorted(counts, key=lambda shape: (shape[0] / shape[1], shape))
    sides, images = np.array(shapes), np.array([counts[shape] for shape in shapes])
    # pixels[start, end]: what shapes[start:end] cost on one canvas.
    pixels = np.full((len(shapes) + 1,) * 2, np.inf)
    for start in range(len(shapes)):
        areas = np.maximum.accumulate(sides[start:]).prod(axis=1)
        pixels[start, start + 1 :] = areas * images[start:].cumsum()

    # best[end] and cuts[end] describe shapes[:end]; each round allows one more group.
    best, cuts = pixels[0], [[0] for _ in pixels]
    chosen, chosen_pixels = cuts[-1], best[-1]
    for _ in range(most - 1):
        totals = best[:, None] + pixels
        best, cuts = totals.min(axis=0), [[*cuts[cut], cut] for cut in totals.argmin(axis=0)]
        if best[-1] < chosen_pixels * (1 - _LEAST_SAVING):
            chosen, chosen_pixels = cuts[-1], best[-1]
    return [shapes[a:b] for a, b in zip(chosen, [*chosen[1:], len(shapes)], strict=True)]
