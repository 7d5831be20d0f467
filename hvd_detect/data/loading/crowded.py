"""Bounds the objects that one image brings to a step, and with them the step's memory."""

from dataclasses import replace

import numpy as np

from hvd_detect.data.example import Example


def limit_objects(example: Example, most: int, seed: int) -> Example:
    """Cuts an example down to at most `most` objects.

    The objects in a random vertical strip are kept. Those to the left of it become one crowd box,
    and so do those to the right, so that none of them is taught as background.
    """
    total = len(example.labels)
    if total <= most:
        return example
    x0, _, x1, _ = example.boxes.T
    left_to_right = np.argsort(x0 + x1, kind="stable")
    count = most - 2  # leaves room for the two crowds
    # A strip may begin beyond an edge, or the objects there would hardly ever be learnt.
    start = np.random.default_rng(seed).integers(-count // 2, total - count // 2)
    start = np.clip(start, 0, total - count)
    left, kept, right = np.split(left_to_right, [start, start + count])

    # Each side's first object lends its row to that side's crowd.
    sides = [side for side in (left, right) if len(side)]
    rows = np.concatenate([kept, [side[0] for side in sides]]).astype(int)
    boxes = example.boxes[rows]
    crowd = example.crowd[rows]
    for row, side in enumerate(sides, count):
        members = example.boxes[side]
        boxes[row] = [*members[:, :2].min(axis=0), *members[:, 2:].max(axis=0)]
        crowd[row] = True
    return replace(
        example,
        boxes=boxes,
        crowd=crowd,
        labels=example.labels[rows],
        areas=example.areas[rows],
        difficult=example.difficult[rows],
        outline_keys=example.outline_keys[rows],
        keypoints=example.keypoints[rows],
    )
