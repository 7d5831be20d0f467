"""From a TensorFlow function to ONNX, by tf2onnx, with ONNX's own ops for NMS and group norm."""

import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
import tensorflow as tf
import tf2onnx
from tf2onnx.handler import tf_op

from hvd_detect.geometry.shapes import reshaped
from hvd_detect.serving.signature import Outputs

_OPSET = 17


def converted(function: Callable[[tf.Tensor], Outputs], source: tf.TensorSpec) -> onnx.ModelProto:
    logging.getLogger("tf2onnx").setLevel(logging.ERROR)
    graph = tf.function(lambda x: function(x), autograph=False)
    convert = partial(tf2onnx.convert.from_function, graph, [source], _OPSET)
    # To survive a failing optimizer, tf2onnx copies the graph before each: a third of its time.
    try:
        with patch.dict(os.environ, TF2ONNX_CATCH_ERRORS="FALSE"):
            return convert()[0]
    except Exception:
        return convert()[0]


class OnnxOps:
    """These leave stand-ins in TensorFlow's graph, which `_StandIns` converts."""

    def survivors(
        self, boxes: tf.Tensor, valid: tf.Tensor, max_iou: float, limit: int
    ) -> tf.Tensor:
        count = valid.shape[1]
        # Runtimes order equal scores differently, and places are never equal.
        places = tf.where(valid, tf.range(count, 0, -1, dtype=tf.float32), 0.0)[:, None]
        settings = tf.constant([limit], tf.int64), tf.constant([float(max_iou)]), tf.constant([0.5])
        return _stand_in("NonMaxSuppression", [boxes, places, *settings], [count]) > 0

    def group_norm(self, x: tf.Tensor, groups: int, epsilon: float) -> tf.Tensor:
        planes = tf.transpose(x, [0, 3, 1, 2])
        settings = np.ones(groups, np.float32), np.zeros(groups, np.float32), np.float32(epsilon)
        inputs = [reshaped(planes, [groups, -1]), *settings]
        normed = _stand_in("InstanceNormalization", inputs, planes.shape[1:])
        return tf.transpose(normed, [0, 2, 3, 1])


def _stand_in(op: str, inputs: list[Any], shape: list[int]) -> tf.Tensor:
    """An op that is never run. Its result is float32 [images, *shape]."""
    (result,) = tf.raw_ops.PyFunc(input=inputs, token=op, Tout=[tf.float32])
    return tf.reshape(result, [inputs[0].shape[0] or -1, *shape])


@tf_op("PyFunc")
class _StandIns:
    @classmethod
    def version_1(cls, graph: Any, node: Any, **_: object) -> None:
        def add(op: str, inputs: list[str], **attributes: object) -> str:
            return graph.make_node(op, inputs, attributes).output[0]

        op, inputs = node.get_attr_str("token"), list(node.input)
        if op == "InstanceNormalization":
            result = add(op, inputs[:3], epsilon=float(node.inputs[3].get_tensor_value()))
        elif op == "NonMaxSuppression":
            # Its rows are as many as survive. Written into zeros, they have a static shape again.
            chosen, places = add(op, inputs), inputs[1]
            zeros, marks = add("Sub", [places, places]), add("GatherND", [places, chosen])
            result = add("ScatterND", [zeros, chosen, marks])
        else:
            raise ValueError(f"{node.name} calls Python, which an exported file cannot do")
        graph.replace_all_inputs(node.output[0], result)
        graph.remove_node(node.name)
