import numpy as np
import tensorflow as tf

from hvd_detect.config.model_schema import DetectionConfig
from hvd_detect.models.detections import select_detections


def test_only_a_box_of_the_same_class_suppresses_another():
    boxes = tf.constant([[0, 0, 10, 10], [0, 1, 10, 10], [20, 0, 45, 10.0]])[None, :, None]
    scores = tf.constant([[[0.9, 0.0], [0.8, 0.7], [0.01, 0.6]]])
    found = select_detections(boxes, scores, tf.constant([[20, 40]]), DetectionConfig(limit=4))
    np.testing.assert_allclose(found.scores[0], [0.9, 0.7, 0.6, 0])
    assert found.labels[0, :3].numpy().tolist() == [0, 1, 1]
    assert found.boxes[0, 2].numpy().tolist() == [20, 0, 40, 10]
