"""The cheapest one-to-one assignment, for many problems at once, in ops that XLA compiles.

Each row takes its cheapest column if that is free. The others are placed one by one, along shortest
augmenting paths (Jonker and Volgenant, 1987). Ties go to the lowest index.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

# This replaces any cost that is not finite, which would keep a search from ending.
_LARGEST_COST = 1e4


class _Search(NamedTuple):
    """The state of Dijkstra's search for a free column, from one row of each problem."""

    is_open: tf.Tensor  # [problems]: whether no free column has been reached yet
    row: tf.Tensor  # [problems]: the row from which the search goes on
    column: tf.Tensor  # [problems]: the last column reached, or -1
    length: tf.Tensor  # [problems]: the length of the path to that column
    distances: tf.Tensor  # [problems, columns]
    came_from: tf.Tensor  # [problems, columns]: the column before each on its path, or -1
    is_reached: tf.Tensor  # [problems, columns]


def cheapest_assignment(costs: tf.Tensor, is_real: tf.Tensor) -> tf.Tensor:
    """Gives each real row a column of its own, at the least total cost.

    costs: [problems, rows, columns]; is_real: [problems, rows], the rows that need a column.
    Returns each column's row, or -1: [problems, columns]. If there are more real rows than
    columns, every column gets a row and the other rows get none.
    """
    rows, columns = costs.shape[1:]
    costs = tf.where(tf.abs(costs) < _LARGEST_COST, costs, _LARGEST_COST)
    # A spare column, at no cost, takes each row that the real columns have no room for.
    costs = tf.pad(costs, [[0, 0], [0, 0], [0, max(rows - columns, 0)]])
    real_rows = tf.reduce_sum(tf.cast(is_real, tf.int32), 1, keepdims=True)
    needed_columns = tf.maximum(real_rows, columns)
    is_barred = tf.range(costs.shape[2]) >= needed_columns

    # Each row claims its cheapest column. The first claimant owns it, and the others wait.
    cheapest = _argmin(tf.where(is_barred[:, None], np.inf, costs))
    claims = (cheapest[..., None] == tf.range(costs.shape[2])) & is_real[..., None]
    owners = tf.reduce_min(tf.where(claims, tf.range(rows)[:, None], rows), 1)
    is_waiting = is_real & (tf.gather(owners, cheapest, batch_dims=1) != tf.range(rows))
    owners = tf.where(owners < rows, owners, -1)
    prices = tf.zeros(is_barred.shape)

    def any_waiting(is_waiting: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
        return tf.reduce_any(is_waiting)

    def place_one(is_waiting: tf.Tensor, owners: tf.Tensor, prices: tf.Tensor) -> list[tf.Tensor]:
        row = _argmin(tf.where(is_waiting, 0.0, 1.0))
        is_unsolved = tf.reduce_any(is_waiting, 1)
        path = _shortest_path(costs, prices, owners, is_barred, row, is_unsolved)
        prices += tf.where(path.is_reached, path.distances - path.length[:, None], 0.0)
        still_waiting = is_waiting & (tf.range(rows) != row[:, None])
        return [still_waiting, _shift_along_path(owners, row, path), prices]

    _, owners, _ = tf.while_loop(any_waiting, place_one, [is_waiting, owners, prices])
    return owners[:, :columns]


def _shortest_path(
    costs: tf.Tensor,
    prices: tf.Tensor,
    owners: tf.Tensor,
    is_barred: tf.Tensor,
    row: tf.Tensor,
    is_unsolved: tf.Tensor,
) -> _Search:
    """Finds the shortest path from `row` to a free column, by costs less their column's price.

    costs: [problems, rows, columns]; prices, owners, is_barred: [problems, columns];
    row, is_unsolved: [problems].
    """

    def reach_next(state: _Search) -> list[_Search]:
        reduced_costs = _at(costs, state.row) - prices
        held_cost = tf.where(state.column >= 0, _at(reduced_costs, state.column), 0.0)
        through_row = reduced_costs + (state.length - held_cost)[:, None]
        is_closed = state.is_reached | is_barred | ~state.is_open[:, None]
        is_shorter = (through_row < state.distances) & ~is_closed
        distances = tf.where(is_shorter, through_row, state.distances)
        nearest = _argmin(tf.where(is_closed, np.inf, distances))
        column = tf.where(state.is_open, nearest, state.column)
        owner = _at(owners, column)
        next_state = _Search(
            is_open=state.is_open & (owner >= 0),
            row=owner,
            column=column,
            length=_at(distances, column),
            distances=distances,
            came_from=tf.where(is_shorter, state.column[:, None], state.came_from),
            is_reached=state.is_reached | (tf.range(prices.shape[1]) == column[:, None]),
        )
        return [next_state]

    start = _Search(
        is_open=is_unsolved,
        row=row,
        column=tf.fill(prices.shape[:1], -1),
        length=tf.zeros(prices.shape[:1]),
        distances=tf.fill(prices.shape, np.inf),
        came_from=tf.fill(prices.shape, -1),
        is_reached=tf.zeros(prices.shape, tf.bool),
    )
    [path] = tf.while_loop(lambda state: tf.reduce_any(state.is_open), reach_next, [start])
    return path


def _shift_along_path(owners: tf.Tensor, row: tf.Tensor, path: _Search) -> tf.Tensor:
    """Moves each row on the path on by one column, and gives the first column to the new `row`.

    owners: [problems, columns]; row: [problems]. Returns the new owners.
    """

    def shift(column: tf.Tensor, owners: tf.Tensor) -> list[tf.Tensor]:
        before = tf.where(column >= 0, _at(path.came_from, column), -1)
        new_owner = tf.where(before >= 0, _at(owners, before), row)
        is_target = tf.range(owners.shape[1]) == column[:, None]
        return [before, tf.where(is_target, new_owner[:, None], owners)]

    def any_unfinished(column: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        return tf.reduce_any(column >= 0)

    _, owners = tf.while_loop(any_unfinished, shift, [path.column, owners])
    return owners


def _argmin(values: tf.Tensor) -> tf.Tensor:
    return tf.argmin(values, -1, output_type=tf.int32)


def _at(values: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    """Picks one entry for each problem. An index of -1 gives a value that must not be used.

    values: [problems, n, ...]; index: [problems] -> [problems, ...]
    """
    return tf.gather(values, tf.maximum(index, 0), batch_dims=1)
