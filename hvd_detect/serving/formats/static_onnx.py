"""ONNX for serving: one canvas, a batch of images, and no branch or loop."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
import tensorflow as tf

from hvd_detect.evaluation.predictions import Prediction
from hvd_detect.geometry import native
from hvd_detect.geometry.shapes import image_count
from hvd_detect.inference.predictor import Fitted, Predictor
from hvd_detect.models.detections import best_detections, select_detections
from hvd_detect.models.model import Model
from hvd_detect.runs.checkpoints import State
from hvd_detect.serving.formats.onnx import in_onnx_runtime
from hvd_detect.serving.formats.onnx_conversion import OnnxOps, converted
from hvd_detect.serving.metadata import Static
from hvd_detect.serving.signature import (
    IMAGE_INPUT,
    Outputs,
    Runner,
    as_outputs,
    from_outputs,
    outputs,
    raw_outputs,
    size_within,
)

_BATCH_IF_OPEN = 4


def write(model: Model, state: State, path: Path, static: Static) -> None:
    def serve(images: tf.Tensor) -> Outputs:
        sizes = tf.tile([list(static.size)], [image_count(images), 1])
        if static.nms:
            return outputs(model, images, sizes, state.class_ids)
        return raw_outputs(model, images, sizes)

    with native.using(OnnxOps()):
        source = tf.TensorSpec([static.batch, *static.size, 3], tf.uint8, IMAGE_INPUT.name)
        whole = converted(serve, source)
        shapes = tf.function(serve, autograph=False).get_concrete_function(source).output_shapes
    # Servers plan their memory by the declared shapes.
    for value in (*whole.graph.input, *whole.graph.output):
        shape = [static.batch or "batch", *shapes.get(value.name, source.shape)[1:]]
        value.type.CopyFrom(
            onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shape)
        )
    onnx.save(whole, path)


def runtimes() -> dict[str, Callable[[Path], Runner]]:
    """Those that are installed, by name."""
    others = {"OpenVINO": in_openvino} if importlib.util.find_spec("openvino") else {}
    return {"ONNX Runtime": in_onnx_runtime, **others}


def in_openvino(path: Path) -> Runner:
    # Otherwise the import reports itself to Intel.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    # It would choose bfloat16 where the CPU has it.
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda x: {name: y for port, y in compiled(x).items() for name in port.names}


class StaticPredictor(Predictor):
    """Does around the file what its metadata asks of an application."""

    def __init__(self, runner: Runner, state: State, static: Static) -> None:
        super().__init__(state.config, state.targets == "classes", static.batch or _BATCH_IF_OPEN)
        self._runner, self._state, self._size = runner, state, static.size

    def _fit(self, pixels: np.ndarray) -> Fitted:
        image = self._on_canvas(pixels, size_within(pixels, self._size, self._data), self._size)
        return image._replace(canvas=image.canvas.round().astype(np.uint8))

    def _run(self, batch: Sequence[Fitted]) -> list[Prediction]:
        found = self._runner(np.stack([each.canvas for each in batch]))
        if "raw_detection_boxes" in found:
            found = self._chosen(found["raw_detection_boxes"], found["raw_detection_scores"])
        return [
            from_outputs(found, row, self._state, size, np.divide(fitted, self._size))
            for row, (_, fitted, size) in enumerate(batch)
        ]

    def _chosen(self, boxes: np.ndarray, scores: np.ndarray) -> Outputs:
        sizes = tf.constant([self._size] * len(boxes))
        boxes = boxes[..., [1, 0, 3, 2]] * np.array(self._size[::-1] * 2, np.float32)
        choose = best_detections if boxes.ndim == 3 else select_detections
        found = choose(tf.constant(boxes), tf.constant(scores), sizes, self._detections)
        return as_outputs(found, sizes, self._state.class_ids)
