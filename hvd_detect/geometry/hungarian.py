"""The cheapest one-to-one assignment, for many problems at once, in ops that XLA compiles.

Each row takes its cheapest column if that is free. The others are placed one by one, along shortest
augmenting paths (Jonker and Volgenant, 1987). Ties go to the lowest index.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

# Stands in for a cost that is not finite, which would keep a search from ending.
_LARGEST_COST = 1e4


class _Search(NamedTuple):
    """Dijkstra's search from one row of each problem."""

    is_open: tf.Tensor  # [problems]: no free column has been reached yet
    row: tf.Tensor  # [problems]: the one to go on from
    column: tf.Tensor  # [problems]: the last one reached, or -1
    length: tf.Tensor  # [problems]: of the path to that column
    distances: tf.Tensor  # [problems, columns]
    came_from: tf.Tensor  # [problems, columns]: the column before each on its path, or -1
    is_reached: tf.Tensor  # [problems, columns]


def cheapest_assignment(costs: tf.Tensor, is_real: tf.Tensor) -> tf.Tensor:
    """costs: [problems, rows, columns]; is_real: [problems, rows], the rows that want a column.

    Returns each column's row, or -1: [problems, columns]. With more real rows than columns, each
    column gets one.
    """
    rows, columns = costs.shape[1:]
    costs = tf.where(tf.abs(costs) < _LARGEST_COST, costs, _LARGEST_COST)
    # A spare column, at no cost, takes each row that the real columns have no room for.
    costs = tf.pad(costs, [[0, 0], [0, 0], [0, max(rows - columns, 0)]])
    wanted = tf.maximum(tf.reduce_sum(tf.cast(is_real, tf.int32), 1, keepdims=True), columns)
    is_barred = tf.range(costs.shape[2]) >= wanted

    cheapest = _lowest(tf.where(is_barred[:, None], np.inf, costs))
    claims = (cheapest[..., None] == tf.range(costs.shape[2])) & is_real[..., None]
    owners = tf.reduce_min(tf.where(claims, tf.range(rows)[:, None], rows), 1)
    is_waiting = is_real & (tf.gather(owners, cheapest, batch_dims=1) != tf.range(rows))

    def place_one(is_waiting: tf.Tensor, owners: tf.Tensor, prices: tf.Tensor) -> list[tf.Tensor]:
        row = _lowest(tf.where(is_waiting, 0.0, 1.0))
        found = _search(costs, prices, owners, is_barred, row, tf.reduce_any(is_waiting, 1))
        prices += tf.where(found.is_reached, found.distances - found.length[:, None], 0.0)
        return [is_waiting & (tf.range(rows) != row[:, None]), _shifted(owners, row, found), prices]

    first = [is_waiting, tf.where(owners < rows, owners, -1), tf.zeros(is_barred.shape)]
    _, owners, _ = tf.while_loop(lambda waiting, *_: tf.reduce_any(waiting), place_one, first)
    return owners[:, :columns]


def _search(
    costs: tf.Tensor,
    prices: tf.Tensor,
    owners: tf.Tensor,
    is_barred: tf.Tensor,
    row: tf.Tensor,
    is_wanted: tf.Tensor,
) -> _Search:
    """The shortest path from `row` to a free column, by costs less their column's price."""

    def reach_next(state: _Search) -> list[_Search]:
        reduced = _at(costs, state.row) - prices
        held = tf.where(state.column >= 0, _at(reduced, state.column), 0.0)
        through = reduced + (state.length - held)[:, None]
        is_closed = state.is_reached | is_barred | ~state.is_open[:, None]
        is_shorter = (through < state.distances) & ~is_closed
        distances = tf.where(is_shorter, through, state.distances)
        nearest = _lowest(tf.where(is_closed, np.inf, distances))
        column = tf.where(state.is_open, nearest, state.column)
        owner = _at(owners, column)
        return [
            _Search(
                state.is_open & (owner >= 0),
                owner,
                column,
                _at(distances, column),
                distances,
                tf.where(is_shorter, state.column[:, None], state.came_from),
                state.is_reached | (tf.range(prices.shape[1]) == column[:, None]),
            )
        ]

    shape = prices.shape
    start = tf.fill(shape[:1], -1), tf.zeros(shape[:1]), tf.fill(shape, np.inf), tf.fill(shape, -1)
    first = _Search(is_wanted, row, *start, tf.zeros(shape, tf.bool))
    return tf.while_loop(lambda state: tf.reduce_any(state.is_open), reach_next, [first])[0]


def _shifted(owners: tf.Tensor, row: tf.Tensor, path: _Search) -> tf.Tensor:
    """Each row on the path moves on by one column, which frees the first for the new `row`."""

    def shift(column: tf.Tensor, owners: tf.Tensor) -> list[tf.Tensor]:
        before = tf.where(column >= 0, _at(path.came_from, column), -1)
        mover = tf.where(before >= 0, _at(owners, before), row)
        is_target = tf.range(owners.shape[1]) == column[:, None]
        return [before, tf.where(is_target, mover[:, None], owners)]

    return tf.while_loop(lambda at, _: tf.reduce_any(at >= 0), shift, [path.column, owners])[1]


def _lowest(values: tf.Tensor) -> tf.Tensor:
    return tf.argmin(values, -1, output_type=tf.int32)


def _at(values: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    """values: [problems, n, ...]; index: [problems], where -1 gives a value that is not used."""
    return tf.gather(values, tf.maximum(index, 0), batch_dims=1)
