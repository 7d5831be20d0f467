"""Converts a TensorFlow function to ONNX, with ONNX's own ops for NMS and group norm.

This is the only file that uses tf2onnx. `_StandIns` relies on its internals, which
tests/serving/test_onnx_conversion.py checks.
"""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
import tf2onnx
from onnx import helper, numpy_helper
from tf2onnx.handler import tf_op

from hvd_detect.geometry.shapes import reshaped
from hvd_detect.serving.signature import Outputs

_OPSET = 17
# TensorRT refuses a TopK of 3,840 or more.
_LARGEST_TOP_K = 3839


def to_onnx(function: Callable[[tf.Tensor], Outputs], input_spec: tf.TensorSpec) -> onnx.ModelProto:
    """Converts a function of one tensor. Its outputs are named after their keys."""
    logging.getLogger("tf2onnx").setLevel(logging.ERROR)
    # The lambda gives a `partial` the plain signature that tracing needs.
    traced = tf.function(lambda x: function(x), autograph=False)
    model, _ = tf2onnx.convert.from_function(traced, [input_spec], _OPSET)
    _round_scales_up(model.graph)
    _split_large_top_ks(model.graph)
    return model


def _round_scales_up(graph: onnx.GraphProto) -> None:
    """Raises each fractional scale of a Resize to the next float, so that no pixel is lost.

    tf2onnx turns a size into a float32 scale, and ONNX's shape inference rounds the product
    down. For 384 pixels and a scale of 448 / 384, it would expect 447.
    """
    names = {node.input[2] for node in graph.node if node.op_type == "Resize"}
    for tensor in graph.initializer:
        if tensor.name in names:
            scales = numpy_helper.to_array(tensor)
            # A whole scale is its own ceiling, so it stays as it is.
            raised = np.nextafter(scales, np.ceil(scales))
            tensor.CopyFrom(numpy_helper.from_array(raised, tensor.name))


def _split_large_top_ks(graph: onnx.GraphProto) -> None:
    """Replaces each TopK that is too large for TensorRT by several with the same result."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        count = 0
        if node.op_type == "TopK" and node.input[1] in constants:
            count = numpy_helper.to_array(constants[node.input[1]]).item()
        nodes += _top_k_in_rounds(node, count) if count > _LARGEST_TOP_K else [node]
    graph.ClearField("node")
    graph.node.extend(nodes)


def _top_k_in_rounds(top_k: onnx.NodeProto, count: int) -> list[onnx.NodeProto]:
    """Returns nodes that take the best of the last axis's floats, strike those out, and repeat."""
    nodes: list[onnx.NodeProto] = []

    def add(op: str, inputs: list[str], outputs: int = 1, **attributes: Any) -> list[str]:
        names = [f"{top_k.output[0]}/{len(nodes)}:{number}" for number in range(outputs)]
        nodes.append(helper.make_node(op, inputs, names, **attributes))
        return names

    remaining = top_k.input[0]
    rounds: list[list[str]] = []
    for start in range(0, count, _LARGEST_TOP_K):
        if rounds:
            _, taken = rounds[-1]
            lowest = numpy_helper.from_array(np.array([-np.inf], np.float32))
            (struck,) = add("ConstantOfShape", add("Shape", [taken]), value=lowest)
            (remaining,) = add("ScatterElements", [remaining, taken, struck], axis=-1)
        share = np.array([min(count - start, _LARGEST_TOP_K)], np.int64)
        (k,) = add("Constant", [], value=numpy_helper.from_array(share))
        rounds.append(add("TopK", [remaining, k], outputs=2))
    for parts, output in zip(zip(*rounds, strict=True), top_k.output, strict=True):
        nodes.append(helper.make_node("Concat", parts, [output], axis=-1))
    return nodes


class OnnxOps:
    """The `NativeOps` of ONNX. They leave stand-ins in the graph, which `_StandIns` converts."""

    def survivors(
        self, boxes: tf.Tensor, valid: tf.Tensor, max_iou: float, limit: int
    ) -> tf.Tensor:
        """Applies NMS. boxes: [images, boxes, 4], best first; valid, result: [images, boxes]."""
        count = valid.shape[1]
        # Runtimes order equal scores differently, so each box scores its place from the end.
        scores = tf.where(valid, tf.range(count, 0, -1, dtype=tf.float32), 0.0)[:, None]
        most_kept = tf.constant([limit], tf.int64)
        iou_threshold = tf.constant([float(max_iou)])
        score_threshold = tf.constant([0.5])
        inputs = [boxes, scores, most_kept, iou_threshold, score_threshold]
        return _stand_in("NonMaxSuppression", inputs, [count]) > 0

    def group_norm(self, x: tf.Tensor, groups: int, epsilon: float) -> tf.Tensor:
        """Normalises [images, height, width, channels], with each group as one instance."""
        channels_first = tf.transpose(x, [0, 3, 1, 2])
        scale = np.ones(groups, np.float32)
        bias = np.zeros(groups, np.float32)
        inputs = [reshaped(channels_first, [groups, -1]), scale, bias, np.float32(epsilon)]
        normalised = _stand_in("InstanceNormalization", inputs, channels_first.shape[1:])
        return tf.transpose(normalised, [0, 2, 3, 1])

    def scale_pixels(self, pixels: tf.Tensor, scale: np.ndarray, shift: np.ndarray) -> tf.Tensor:
        """Scales [images, height, width, 3] by whole rows, since three values broadcast slowly."""
        height, width = pixels.shape[1:3]
        rows = reshaped(pixels, [height, -1]) * np.tile(scale, width) + np.tile(shift, width)
        return reshaped(rows, pixels.shape[1:])

    def padded_max_pool(self, x: tf.Tensor) -> tf.Tensor:
        """Pools [images, rows, columns, channels], without a padded copy of the largest map."""
        return tf.nn.max_pool2d(x, 3, 2, [[0, 0], [1, 1], [1, 1], [0, 0]])


def _stand_in(op: str, inputs: list[Any], shape: list[int]) -> tf.Tensor:
    """Adds an op that only names an ONNX op, and is never run. It is float32 [images, *shape]."""
    (result,) = tf.raw_ops.PyFunc(input=inputs, token=op, Tout=[tf.float32])
    images = inputs[0].shape[0] or -1
    return tf.reshape(result, [images, *shape])


@tf_op("PyFunc")
class _StandIns:
    """The handler with which tf2onnx replaces each stand-in by the op that it names."""

    @classmethod
    def version_1(cls, graph: Any, node: Any, **_: object) -> None:
        def add(op: str, inputs: list[str], **attributes: object) -> str:
            return graph.make_node(op, inputs, attributes).output[0]

        op = node.get_attr_str("token")
        if op == "InstanceNormalization":
            x, scale, bias, _epsilon = node.input
            # ONNX takes the epsilon as an attribute.
            epsilon = float(node.inputs[-1].get_tensor_value())
            result = add(op, [x, scale, bias], epsilon=epsilon)
        elif op == "NonMaxSuppression":
            _boxes, scores, *_settings = node.input
            survivors = add(op, list(node.input))
            # The op has a row for each survivor. Written into zeros, they have a static shape.
            zeros = add("Sub", [scores, scores])
            their_scores = add("GatherND", [scores, survivors])
            result = add("ScatterND", [zeros, survivors, their_scores])
        else:
            raise ValueError(f"{node.name} calls Python, which an exported file cannot do")
        graph.replace_all_inputs(node.output[0], result)
        graph.remove_node(node.name)
