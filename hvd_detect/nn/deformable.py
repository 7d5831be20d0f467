"""Deformable attention (Zhu et al., 2021): a query reads a few points in and around its box."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hvd_detect.geometry.shapes import image_count, reshaped
from hvd_detect.nn.layers import Dense
from hvd_detect.nn.scope import ZEROS, Scope


class Memory(NamedTuple):
    """The feature maps that queries read, flattened into one list of cells."""

    cells: tf.Tensor  # float32 [images, cells, width]
    shapes: list[tuple[int, int]]  # each map's rows and columns

    @staticmethod
    def of(maps: Sequence[tf.Tensor]) -> "Memory":
        """Flattens maps, each [images, rows, columns, width]."""
        cells = tf.concat([reshaped(x, [-1, x.shape[-1]]) for x in maps], 1)
        # The gradient adds hundreds of taps into one cell, which 16 bits cannot count.
        return Memory(tf.cast(cells, tf.float32), [(x.shape[1], x.shape[2]) for x in maps])


class DeformableAttention:
    """D-FINE's deformable attention, which has no projection before or after the sampling.

    `points` holds, for each map, the number of points at which each head samples it.
    """

    def __init__(self, scope: Scope, width: int, heads: int, points: Sequence[int]) -> None:
        self._heads = heads
        self._points = list(points)
        samples = heads * sum(points)
        first_offsets = _offsets_along_rays(heads, points).ravel()
        self._offsets = Dense(
            scope.child("offsets"),
            (width, 2 * samples),
            ZEROS,
            initial_bias=lambda *_: first_offsets,
        )
        self._shares = Dense(scope.child("shares"), (width, samples), ZEROS)

    def __call__(self, queries: tf.Tensor, boxes: tf.Tensor, memory: Memory) -> tf.Tensor:
        """Reads the memory around each query's box, into [images, queries, width].

        queries: [images, queries, width].
        boxes: [images, queries, 4], the centre's x and y, the width and the height, as fractions.
        """
        in_float32 = tf.cast(queries, tf.float32)
        by_point = [queries.shape[1], self._heads, -1]
        offsets = reshaped(self._offsets(in_float32), [*by_point, 2])
        x_offsets, y_offsets = tf.unstack(offsets, axis=-1)
        centre_x, centre_y, width, height = tf.split(boxes[:, :, None], 4, axis=-1)
        # An offset that equals its map's number of points reaches the box's edge.
        offset_unit = (0.5 / np.repeat(self._points, self._points)).astype(np.float32)
        x = centre_x + x_offsets * offset_unit * width
        y = centre_y + y_offsets * offset_unit * height
        shares = tf.nn.softmax(reshaped(self._shares(in_float32), by_point))
        return tf.cast(sample_maps(memory, self._points, x, y, shares), queries.dtype)


def _offsets_along_rays(heads: int, points: Sequence[int]) -> np.ndarray:
    """The first offsets, [heads, all points, 2]: each head looks along a ray to the box's edge."""
    angles = np.arange(heads) * 2 * np.pi / heads
    rays = np.stack([np.cos(angles), np.sin(angles)], 1)
    rays_to_edge = rays / abs(rays).max(axis=1, keepdims=True)
    steps = np.concatenate([np.arange(1, count + 1) for count in points])
    return rays_to_edge[:, None] * steps[:, None]


def sample_maps(
    memory: Memory, points: Sequence[int], x: tf.Tensor, y: tf.Tensor, shares: tf.Tensor
) -> tf.Tensor:
    """Sums bilinear samples of the maps, weighted by their `shares`: [images, queries, width].

    x, y, shares: [images, queries, heads, all points]; x and y are fractions of a map's sides.
    Each head reads its own channels, and a map is zero outside its edges.
    """
    _, cells, width = memory.cells.shape
    _, queries, heads, _ = shares.shape
    # These three describe the map that each point reads: [all points].
    rows, columns = np.repeat(np.array(memory.shapes, np.int32), points, axis=0).T
    map_sizes = np.prod(memory.shapes, axis=1)
    map_starts = np.repeat(np.cumsum([0, *map_sizes[:-1]]), points)

    # The memory is read as a table, with one entry for each image, cell and head.
    first_in_image = (map_starts * heads + np.arange(heads)[:, None]).astype(np.int32)
    first_entries = tf.range(image_count(x))[:, None, None, None] * (cells * heads) + first_in_image
    x_neighbours = _neighbours(x, columns)
    y_neighbours = _neighbours(y, rows)
    entries = []
    weights = []
    for row, row_weight in y_neighbours:
        for column, column_weight in x_neighbours:
            entries.append(first_entries + (row * columns + column) * heads)
            weights.append(shares * row_weight * column_weight)

    taps = 4 * sum(points)
    index = tf.reshape(tf.concat(entries, -1), [-1, taps])
    weight = tf.reshape(tf.concat(weights, -1), [-1, taps])
    table = tf.reshape(memory.cells, [-1, width // heads])
    values = tf.gather(table, index)
    return tf.reshape(tf.matmul(weight[:, None], values), [-1, queries, width])


def _neighbours(fractions: tf.Tensor, lengths: np.ndarray) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """The cell before each point and the cell after it along one axis, each as (index, weight).

    fractions: [..., all points], which is also the shape of each result; lengths: [all points].
    """
    position = fractions * lengths.astype(np.float32) - 0.5
    before = tf.floor(position)
    past_before = position - before
    neighbours = []
    for cell, weight in ((before, 1 - past_before), (before + 1, past_before)):
        # A point that is not finite must still give a valid index: the loss reports it.
        is_inside = (cell >= 0) & (cell < lengths.astype(np.float32))
        index = tf.cast(tf.where(is_inside, cell, 0.0), tf.int32)
        neighbours.append((index, weight * tf.cast(is_inside, tf.float32)))
    return neighbours
