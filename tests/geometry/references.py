"""Slow, plain versions of the geometry, written from the definitions, and boxes to try them on."""

import math

import numpy as np
from hypothesis import strategies as st

SIDE = 32
# Quarter pixels are exact in float32, so ties are real ties. Some lie on or beyond the border.
_corner = st.one_of(st.sampled_from([0, SIDE * 4]), st.integers(-16, SIDE * 4 + 16))
_extent = st.one_of(st.just(1), st.integers(1, SIDE * 4))
box = st.builds(
    lambda x, y, w, h: [x / 4, y / 4, (x + w) / 4, (y + h) / 4], _corner, _corner, _extent, _extent
)


def box_lists(least=0, most=12):
    lists = st.lists(box, min_size=least, max_size=most)
    return lists.map(lambda boxes: np.array(boxes, np.float32).reshape(-1, 4))


def area(a):
    return float(a[2] - a[0]) * float(a[3] - a[1])


def shared(a, b):
    width, height = (float(min(a[i + 2], b[i + 2]) - max(a[i], b[i])) for i in (0, 1))
    return max(width, 0) * max(height, 0)


def iou(a, b):
    return shared(a, b) / (area(a) + area(b) - shared(a, b))


def giou(a, b):
    hull = area([min(a[0], b[0]), min(a[1], b[1]), max(a[2], b[2]), max(a[3], b[3])])
    return iou(a, b) - 1 + (area(a) + area(b) - shared(a, b)) / hull


def encode(a, reference, weights):
    deltas = [0.0] * 4
    for i in (0, 1):
        side = float(reference[i + 2] - reference[i])
        deltas[i] = float(a[i] + a[i + 2] - reference[i] - reference[i + 2]) / 2 / side
        deltas[i + 2] = math.log(float(a[i + 2] - a[i]) / side)
    return np.multiply(deltas, weights)


def numeric_gradient(function, point, step=1e-5):
    point = np.array(point, float)
    nudges = np.eye(len(point)) * step
    return [(function(point + each) - function(point - each)) / (2 * step) for each in nudges]


def roi_align_weights(shape, region, size):
    """[size, size, rows, columns]: RoIAlign is linear, so these give values and gradients."""
    weights = np.zeros((size, size, *shape))
    x0, y0, x1, y1 = map(float, region)
    for row, column, down, across in np.ndindex(size, size, 2, 2):
        y = y0 + (row + (down + 0.5) / 2) * (y1 - y0) / size - 0.5
        x = x0 + (column + (across + 0.5) / 2) * (x1 - x0) / size - 0.5
        if -1 <= y <= shape[0] and -1 <= x <= shape[1]:
            y, x = min(max(y, 0), shape[0] - 1), min(max(x, 0), shape[1] - 1)
            for i, j in np.ndindex(*shape):
                weights[row, column, i, j] += max(1 - abs(y - i), 0) * max(1 - abs(x - j), 0) / 4
    return weights
