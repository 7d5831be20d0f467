import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from hvd_detect.geometry.alignment import assign, cells_in_boxes

CENTRES = np.array([(x, y) for y in range(0, 64, 8) for x in range(0, 64, 8)], np.float32) + 0.5
POSITIVES, POWERS, LEAST_SIDE, SLOTS = 5, (0.5, 4.0), 8.0, 20


def iou(a, b):
    sides = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0)
    return sides.prod() / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - sides.prod())


def by_definition(boxes, scores, truth, labels, is_object):
    """Each positive cell's slot and quality, in plain loops."""
    claims = {}
    for slot in np.flatnonzero(is_object):
        box = truth[slot].astype(float)
        reach = np.maximum(box[2:] - box[:2], LEAST_SIDE) / 2
        inside = np.flatnonzero((abs(CENTRES - (box[:2] + box[2:]) / 2) < reach).all(axis=1))
        ious = {cell: iou(boxes[cell], box) for cell in inside}
        aligned = {n: scores[n, labels[slot]] ** POWERS[0] * ious[n] ** POWERS[1] for n in inside}
        chosen = sorted(aligned, key=aligned.get)[-POSITIVES:]
        for cell in chosen:
            quality = aligned[cell] / aligned[chosen[-1]] * max(ious[n] for n in chosen)
            claims.setdefault(cell, []).append((ious[cell], slot, quality))
    return {cell: max(each)[1:] for cell, each in claims.items()}


def scene(seed):
    random = np.random.default_rng(seed)
    reach = random.uniform(5, 20, (len(CENTRES), 4))
    corners = random.uniform(0, 40, (SLOTS, 2))
    truth = np.hstack([corners, corners + random.uniform(2, 24, (SLOTS, 2))])
    boxes, scores = np.tile(CENTRES, 2) + reach * [-1, -1, 1, 1], random.random((len(CENTRES), 3))
    floats = [each.astype(np.float32) for each in (boxes, scores, truth)]
    return *floats, random.integers(3, size=SLOTS, dtype=np.int32), random.random(SLOTS) < 0.5


def assigned(*arrays):
    boxes, scores, *truth = (tf.constant(each[None]) for each in arrays)
    found = assign(boxes, scores, tf.constant(CENTRES), truth, POSITIVES, POWERS, LEAST_SIDE)
    slots, quality = (each.numpy()[0] for each in found)
    return {cell: (slots[cell], quality[cell]) for cell in np.flatnonzero(quality)}


@given(st.integers(0, 10**6))
def test_the_assignment_follows_its_definition(seed):
    expected, found = by_definition(*scene(seed)), assigned(*scene(seed))
    assert found.keys() == expected.keys()
    for cell, (slot, quality) in expected.items():
        assert found[cell] == (slot, pytest.approx(quality, rel=1e-3))


def test_an_object_between_the_cells_still_has_a_positive():
    boxes, scores, truth, labels, _ = scene(0)
    truth[0] = [10, 10, 13, 13]
    assert list(assigned(boxes, scores, truth, labels, np.arange(SLOTS) == 0)) == [9]


def test_only_the_chosen_boxes_hold_cells():
    boxes = tf.constant([[[0.0, 0, 10, 10], [20, 20, 60, 60]]])
    inside = cells_in_boxes(tf.constant(CENTRES), boxes, tf.constant([[True, False]]))
    assert np.flatnonzero(inside).tolist() == [0, 1, 8, 9]
