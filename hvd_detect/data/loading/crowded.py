"""Bounds the objects that one image brings to a step, and with them the step's memory."""

from dataclasses import replace

import numpy as np

from hvd_detect.data.example import Example


def thinned(example: Example, most: int, seed: int) -> Example:
    """Keeps the objects of a random upright strip. What lies to either side becomes a crowd."""
    if len(example.labels) <= most:
        return example
    order = np.argsort(example.boxes[:, 0] + example.boxes[:, 2], kind="stable")
    count = most - 2
    # A strip may begin beyond an edge, or the objects there would hardly ever be learnt.
    start = np.random.default_rng(seed).integers(-count // 2, len(order) - count // 2)
    left, kept, right = np.split(
        order, np.clip(start, 0, len(order) - count) + np.array([0, count])
    )
    sides = [side for side in (left, right) if len(side)]
    rows = np.concatenate([kept, [side[0] for side in sides]]).astype(int)
    boxes, crowd = example.boxes[rows], example.crowd[rows]
    for row, side in enumerate(sides, count):
        corners = example.boxes[side]
        boxes[row], crowd[row] = [*corners[:, :2].min(axis=0), *corners[:, 2:].max(axis=0)], True
    others = ("labels", "areas", "difficult", "outline_keys", "keypoints")
    return replace(
        example, boxes=boxes, crowd=crowd, **{x: getattr(example, x)[rows] for x in others}
    )
