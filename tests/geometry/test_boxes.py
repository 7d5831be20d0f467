import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given

from hvd_detect.config.model_schema import AnchorConfig
from hvd_detect.geometry import boxes
from hvd_detect.geometry.anchors import grid_anchors
from tests.geometry import references
from tests.geometry.references import box, box_lists

WEIGHTS = (10.0, 5.0)


@given(box_lists(), box_lists())
def test_pairwise_iou(first, second):
    expected = np.reshape([references.iou(a, b) for a in first for b in second], (-1,))
    found = boxes.pairwise_iou(tf.constant(first), tf.constant(second))
    assert found.shape == (len(first), len(second))
    np.testing.assert_allclose(found.numpy().ravel(), expected, atol=1e-6)


@given(box, box)
def test_generalized_iou_and_its_gradient(first, second):
    # Off the quarter-pixel grid, where min and max have a slope.
    first = np.add(first, [0.01, 0.02, 0.03, 0.04])
    point = tf.constant(first)
    with tf.GradientTape() as tape:
        tape.watch(point)
        found = boxes.generalized_iou(point, tf.constant(second, tf.float64))
    assert float(found) == pytest.approx(references.giou(first, second))
    expected = references.numeric_gradient(lambda a: references.giou(a, second), first)
    np.testing.assert_allclose(tape.gradient(found, point), expected, atol=1e-5)


@given(box, box)
def test_coding_follows_the_paper_and_decoding_inverts_it(target, reference):
    point, reference = tf.constant(target), tf.constant(reference)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(point)
        deltas = boxes.encode(point, reference, WEIGHTS)
        decoded = boxes.decode(deltas, reference, WEIGHTS)
        total, mixed = tf.reduce_sum(deltas), tf.reduce_sum(decoded * [1, 2, 3, 4])

    def expected(a):
        return references.encode(a, reference.numpy(), np.repeat(WEIGHTS, 2))

    np.testing.assert_allclose(deltas, expected(target), rtol=1e-5, atol=1e-5)
    slope = references.numeric_gradient(lambda a: expected(a).sum(), target, 1e-3)
    np.testing.assert_allclose(tape.gradient(total, point), slope, rtol=1e-2, atol=1e-2)
    if (deltas[2:] / 5 < np.log(1000 / 16)).numpy().all():
        np.testing.assert_allclose(decoded, target, atol=1e-4)
        np.testing.assert_allclose(tape.gradient(mixed, point), [1, 2, 3, 4], atol=1e-4)


def test_padding_and_wild_codes_stay_finite():
    empty = tf.zeros([4])
    assert np.isfinite(boxes.encode(empty, empty, WEIGHTS)).all()
    assert np.isfinite(boxes.decode(tf.fill([4], 1e4), tf.constant([0.0, 0, 9, 9]), WEIGHTS)).all()
    assert boxes.iou(empty, empty) == boxes.generalized_iou(empty, empty) == 0


def test_clipping_takes_height_then_width():
    clipped = boxes.clip(tf.constant([[[-5.0, -5, 99, 99]]]), tf.constant([[20, 30]]))
    assert clipped.numpy().tolist() == [[[0, 0, 30, 20]]]


def test_anchors_follow_the_order_of_a_flattened_prediction():
    config = AnchorConfig(size=2, scales=(1.0,), ratios=(1.0, 4.0))
    anchors = grid_anchors((2, 3), (16, 24), 8, config).numpy().reshape(2, 3, 2, 4) - 0.5
    assert anchors[1, 2].tolist() == [[8, 0, 24, 16], [12, -8, 20, 24]]
