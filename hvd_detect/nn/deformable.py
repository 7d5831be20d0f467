"""Deformable attention (Zhu et al., 2021): a query reads a few points in and around its box."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hvd_detect.geometry.shapes import image_count, reshaped
from hvd_detect.nn.layers import Dense
from hvd_detect.nn.scope import ZEROS, Scope


class Memory(NamedTuple):
    """The maps that queries read, as one list of cells."""

    cells: tf.Tensor  # float32 [images, cells, width]
    shapes: list[tuple[int, int]]  # each map's rows and columns

    @staticmethod
    def of(maps: Sequence[tf.Tensor]) -> "Memory":
        cells = tf.concat([reshaped(x, [-1, x.shape[-1]]) for x in maps], 1)
        # The gradient adds hundreds of taps into one cell, which 16 bits cannot count.
        return Memory(tf.cast(cells, tf.float32), [(x.shape[1], x.shape[2]) for x in maps])


class DeformableAttention:
    """As D-FINE has it, with no layer before or after the sampling. `points` are each map's."""

    def __init__(self, scope: Scope, width: int, heads: int, points: Sequence[int]) -> None:
        self._heads, self._points = heads, list(points)
        # At first, each head looks along a ray of its own, as far as the box's edge.
        angles = np.arange(heads) * 2 * np.pi / heads
        rays = np.stack([np.cos(angles), np.sin(angles)], 1)
        steps = np.concatenate([np.arange(1, count + 1) for count in points])
        first = (rays / abs(rays).max(axis=1, keepdims=True))[:, None] * steps[:, None]
        self._offsets = Dense(
            scope.child("offsets"), (width, first.size), ZEROS, lambda *_: first.ravel()
        )
        self._shares = Dense(scope.child("shares"), (width, first.size // 2), ZEROS)

    def __call__(self, queries: tf.Tensor, boxes: tf.Tensor, memory: Memory) -> tf.Tensor:
        """queries: [images, queries, width]; boxes: their centres and sides, as fractions."""
        exact, shape = tf.cast(queries, tf.float32), [queries.shape[1], self._heads, -1]
        across, down = tf.unstack(reshaped(self._offsets(exact), [*shape, 2]), axis=-1)
        x, y, width, height = tf.split(boxes[:, :, None], 4, axis=-1)
        reach = (0.5 / np.repeat(self._points, self._points)).astype(np.float32)
        places = x + across * reach * width, y + down * reach * height
        shares = tf.nn.softmax(reshaped(self._shares(exact), shape))
        return tf.cast(sample_maps(memory, self._points, *places, shares), queries.dtype)


def sample_maps(
    memory: Memory, points: Sequence[int], x: tf.Tensor, y: tf.Tensor, shares: tf.Tensor
) -> tf.Tensor:
    """Each head's weighted sum of bilinear samples of its own channels, which are zero outside.

    x, y, shares: [images, queries, heads, all points]. Returns [images, queries, width].
    """
    (_, cells, width), heads = memory.cells.shape, shares.shape[2]
    rows, columns = np.repeat(np.array(memory.shapes, np.int32), points, axis=0).T
    starts = np.repeat(np.cumsum([0, *np.prod(memory.shapes, axis=1)[:-1]]), points)
    # A head's channels of one cell are one row of a table.
    first_rows = (starts * heads + np.arange(heads)[:, None]).astype(np.int32)
    first_rows = tf.range(image_count(x))[:, None, None, None] * (cells * heads) + first_rows
    across = _neighbours(x, columns)
    taps = [
        (first_rows + (row * columns + column) * heads, shares * row_weight * column_weight)
        for row, row_weight in _neighbours(y, rows)
        for column, column_weight in across
    ]
    index, weight = (
        tf.reshape(tf.concat(each, -1), [-1, 4 * sum(points)]) for each in zip(*taps, strict=True)
    )
    values = tf.gather(tf.reshape(memory.cells, [-1, width // heads]), index)
    return tf.reshape(tf.matmul(weight[:, None], values), [-1, shares.shape[1], width])


def _neighbours(fractions: tf.Tensor, lengths: np.ndarray) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Along one axis, the cell before each point and the one after, each with its weight."""
    position = fractions * lengths.astype(np.float32) - 0.5
    before = tf.floor(position)
    beyond, found = position - before, []
    for cell, weight in ((before, 1 - beyond), (before + 1, beyond)):
        # A point that is not finite must still give a valid index: the loss reports it.
        is_inside = (cell >= 0) & (cell < lengths.astype(np.float32))
        index = tf.cast(tf.where(is_inside, cell, 0.0), tf.int32)
        found.append((index, weight * tf.cast(is_inside, tf.float32)))
    return found
