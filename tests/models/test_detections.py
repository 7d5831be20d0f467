import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from hvd_detect.config.model_schema import DetectionConfig
from hvd_detect.models.detections import select_detections
from tests.geometry import references


def test_only_a_box_of_the_same_class_suppresses_another():
    boxes = tf.constant([[0, 0, 10, 10], [0, 1, 10, 10], [20, 0, 45, 10.0]])[None, :, None]
    scores = tf.constant([[[0.9, 0.0], [0.8, 0.7], [0.01, 0.6]]])
    found = select_detections(boxes, scores, tf.constant([[20, 40]]), DetectionConfig(limit=4))
    np.testing.assert_allclose(found.scores[0], [0.9, 0.7, 0.6, 0])
    assert found.labels[0, :3].numpy().tolist() == [0, 1, 1]
    assert found.boxes[0, 2].numpy().tolist() == [20, 0, 40, 10]


def detections(boxes, scores, **settings):
    sizes = tf.constant([[references.SIDE] * 2])
    config = DetectionConfig(**{"limit": 4} | settings)
    return select_detections(boxes[None, :, None], scores[None], sizes, config).row(0)


def test_a_kept_box_moves_towards_those_that_it_suppresses():
    boxes = np.float32([[0, 0, 10, 10], [0, 0, 10, 7.5], [0, 0, 7, 10]])
    scores = np.float32([[0.8, 0], [0.4, 0], [0, 0.6]])
    found = detections(boxes, scores, vote=True)
    # The weights are 0.8 * 0.5 and 0.4 * 0.25. The third box is of another class.
    np.testing.assert_allclose(found.boxes[:2], [[0, 0, 10, 9.5], [0, 0, 7, 10]], atol=1e-5)


@given(references.box_lists(least=1), st.sampled_from([0.1, 0.5, 1.0]), st.integers(0, 2**16))
def test_voting_moves_each_box_to_its_weighted_mean_and_changes_nothing_else(boxes, nms_iou, seed):
    scores = np.random.default_rng(seed).random((len(boxes), 2), np.float32) ** 2
    plain = detections(boxes, scores, nms_iou=nms_iou)
    voted = detections(boxes, scores, nms_iou=nms_iou, vote=True)
    np.testing.assert_array_equal(voted.scores, plain.scores)
    np.testing.assert_array_equal(voted.labels, plain.labels)
    assert np.isfinite(voted.boxes).all()

    voters = boxes.clip(0, references.SIDE)
    for slot in np.flatnonzero(plain.scores):
        box = plain.boxes[slot]
        of_class = scores[:, plain.labels[slot]]
        excess = [max(references.iou(box, voter) - nms_iou, 0) for voter in voters]
        weights = excess * of_class * (of_class >= DetectionConfig().min_score)
        expected = np.average(voters, 0, weights) if weights.any() else box
        np.testing.assert_allclose(voted.boxes[slot], expected, atol=1e-3)
