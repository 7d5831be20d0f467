import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from hvd_detect.geometry.nms import non_max_suppression
from tests.geometry.references import box_lists


def tensorflows(boxes, valid, groups, limit):
    kept = []
    for group in set(groups):
        members = np.flatnonzero(valid & (groups == group))
        order = -members.astype(np.float32)
        kept += members[tf.image.non_max_suppression(boxes[members], order, limit, 0.45)].tolist()
    return sorted(kept)[:limit]


def ours(boxes, valid, groups, limit, function=non_max_suppression):
    index, is_real = function(*map(tf.constant, (boxes, valid, groups)), 0.45, limit)
    assert index.shape == (len(boxes), limit)
    return [row[real].tolist() for row, real in zip(index.numpy(), is_real.numpy(), strict=True)]


@given(box_lists(0, 40), st.integers(1, 20), st.integers(0, 99))
def test_nms_keeps_what_tensorflows_keeps(boxes, limit, seed):
    random = np.random.default_rng(seed)
    valid, groups = random.random(len(boxes)) < 0.9, random.integers(0, 2, len(boxes))
    expected = tensorflows(boxes, valid, groups, limit)
    assert ours(boxes[None], valid[None], groups[None], limit) == [expected]


@pytest.mark.parametrize("xla", [False, True])
def test_nms_over_several_tiles_and_images(xla):
    random = np.random.default_rng(0)
    corners = random.uniform(0, 1, (3, 700, 2)) * np.reshape([20, 100, 400], (3, 1, 1))
    boxes = np.concatenate([corners, corners + random.uniform(15, 30, corners.shape)], axis=2)
    inputs = (
        boxes.astype(np.float32),
        random.random((3, 700)) < 0.9,
        random.integers(0, 2, (3, 700)),
    )
    function = tf.function(non_max_suppression, jit_compile=xla, autograph=False)
    assert ours(*inputs, 300, function) == [
        tensorflows(*row, 300) for row in zip(*inputs, strict=True)
    ]


def test_a_suppressed_box_suppresses_nothing():
    chain = np.array([[[3 * i, 0, 3 * i + 10, 10] for i in range(41)]], np.float32)
    everything = np.ones((1, 41), bool)
    assert ours(chain, everything, everything.astype(int), 41) == [list(range(0, 41, 2))]
