"""The parts of tf2onnx that we rely on, and that it does not promise to keep."""

import numpy as np
import onnx
import pytest
import tensorflow as tf

from hvd_detect.serving.formats.onnx import in_onnx_runtime
from hvd_detect.serving.formats.onnx_conversion import OnnxOps, to_onnx
from hvd_detect.serving.signature import IMAGE_INPUT

CHANGED = "tf2onnx's handlers of ops have changed: mend _StandIns in onnx_conversion.py"


def run_in_onnx(function, values, path, op):
    """Converts a function whose graph must then hold that op, and runs it."""
    spec = tf.TensorSpec(values.shape, tf.float32, IMAGE_INPUT.name)
    try:
        model = to_onnx(lambda x: {"result": function(x)}, spec)
    except Exception as error:
        pytest.fail(f"{CHANGED}: {error!r}")
    ops = {node.op_type for node in model.graph.node}
    assert op in ops and "PyFunc" not in ops, CHANGED
    onnx.save(model, path)
    return in_onnx_runtime(path)(values)["result"]


def test_tf2onnx_lets_us_put_in_onnxs_own_nms(tmp_path):
    boxes = np.float32([[[0, 0, 10, 10], [1, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]]])
    valid = [[True, True, True, False]]

    def survivors(x):
        return OnnxOps().survivors(x, tf.constant(valid), max_iou=0.5, limit=4)

    found = run_in_onnx(survivors, boxes, tmp_path / "m.onnx", "NonMaxSuppression")
    assert found.tolist() == [[True, False, True, False]]


def test_tf2onnx_lets_us_put_in_onnxs_own_norm(tmp_path):
    values = np.random.default_rng(0).normal(size=(2, 3, 5, 4)).astype(np.float32)

    def normalise(x):
        return OnnxOps().group_norm(x, groups=2, epsilon=0.1)

    found = run_in_onnx(normalise, values, tmp_path / "m.onnx", "InstanceNormalization")
    groups = values.reshape(2, 15, 2, 2)
    centred = groups - groups.mean(axis=(1, 3), keepdims=True)
    expected = centred / np.sqrt(groups.var(axis=(1, 3), keepdims=True) + 0.1)
    np.testing.assert_allclose(found, expected.reshape(values.shape), atol=1e-5)


def test_a_large_top_k_is_split_for_tensorrt_and_keeps_its_result(tmp_path):
    values = np.random.default_rng(0).integers(0, 3000, (2, 9000)).astype(np.float32)

    def best(x):
        found, indices = tf.math.top_k(x, 8000)
        return tf.stack([found, tf.cast(indices, tf.float32)])

    found, indices = run_in_onnx(best, values, tmp_path / "m.onnx", "TopK")
    order = np.argsort(-values, kind="stable")[:, :8000]
    np.testing.assert_equal(indices, order)
    np.testing.assert_equal(found, np.take_along_axis(values, order, 1))
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "m.onnx")).graph
    lengths = {each.name: each.type.tensor_type.shape.dim for each in graph.value_info}
    counts = [lengths[x.output[0]][-1].dim_value for x in graph.node if x.op_type == "TopK"]
    assert counts == [3839, 3839, 322]


def test_a_resized_image_has_tensorflows_size_and_pixels(tmp_path):
    values = np.random.default_rng(0).random((1, 384, 96, 1), np.float32)
    # In float32, many of these ratios fall just short, as 448 / 384 does.
    sizes = [(rows, rows // 4 + 16) for rows in range(320, 640, 32)]

    def resized(x):
        # A constant for each pixel, as a ViT's positions are, makes the runtime check the size.
        images = [tf.image.resize(x, size) + np.ones((*size, 1), np.float32) for size in sizes]
        return tf.concat([tf.reshape(image, [-1]) for image in images], 0)

    found = run_in_onnx(resized, values, tmp_path / "m.onnx", "Resize")
    np.testing.assert_allclose(found, resized(values), atol=1e-3)


def test_a_conversion_that_fails_is_not_repeated():
    attempts = []

    def faulty(x):
        attempts.append(x)
        raise ValueError("a fault of the model")

    with pytest.raises(ValueError, match="a fault of the model"):
        to_onnx(faulty, IMAGE_INPUT)
    assert len(attempts) == 1
