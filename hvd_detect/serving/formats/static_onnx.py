"""ONNX for serving: one canvas, a batch of images, and no branch or loop."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
import tensorflow as tf

from hvd_detect.geometry import native
from hvd_detect.geometry.shapes import image_count
from hvd_detect.inference.prediction import Prediction
from hvd_detect.inference.predictor import Fitted, Predictor
from hvd_detect.models.detections import best_detections, select_detections
from hvd_detect.models.model import Model
from hvd_detect.runs.checkpoints import State
from hvd_detect.serving.formats.onnx import in_onnx_runtime
from hvd_detect.serving.formats.onnx_conversion import OnnxOps, to_onnx
from hvd_detect.serving.metadata import Static
from hvd_detect.serving.signature import (
    IMAGE_INPUT,
    SWAP_X_AND_Y,
    Outputs,
    Runner,
    as_outputs,
    from_outputs,
    raw_outputs,
    signature_outputs,
    size_within,
)

# A graph that takes any number of images is run on so many.
_BATCH_IF_OPEN = 4


def write(model: Model, state: State, path: Path, static: Static) -> None:
    """Writes a graph that takes uint8 [batch, height, width, 3], and does not resize it."""

    def serve(images: tf.Tensor) -> Outputs:
        sizes = tf.tile([list(static.size)], [image_count(images), 1])
        if static.nms:
            return signature_outputs(model, images, sizes, state.class_ids)
        return raw_outputs(model, images, sizes)

    input_spec = tf.TensorSpec([static.batch, *static.size, 3], tf.uint8, IMAGE_INPUT.name)
    with native.using(OnnxOps()):
        whole = to_onnx(serve, input_spec)
        traced = tf.function(serve, autograph=False).get_concrete_function(input_spec)
    # Servers plan their memory by the declared shapes, which TensorFlow knows best.
    shapes = {input_spec.name: input_spec.shape, **traced.output_shapes}
    for value in (*whole.graph.input, *whole.graph.output):
        shape = [static.batch or "batch", *shapes[value.name][1:]]
        element_type = value.type.tensor_type.elem_type
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(element_type, shape))
    onnx.save(whole, path)


def runtimes() -> dict[str, Callable[[Path], Runner]]:
    """Returns the function that opens a file in each installed runtime, by the runtime's name."""
    installed: dict[str, Callable[[Path], Runner]] = {"ONNX Runtime": in_onnx_runtime}
    if importlib.util.find_spec("openvino"):
        installed["OpenVINO"] = in_openvino
    return installed


def in_openvino(path: Path) -> Runner:
    """Returns a runner on the CPU that takes a batch, uint8 [images, height, width, 3]."""
    # Without this, importing OpenVINO sends a report to Intel.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    # OpenVINO would choose bfloat16 where the CPU has it.
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    def run(images: np.ndarray) -> dict[str, np.ndarray]:
        return {name: value for port, value in compiled(images).items() for name in port.names}

    return run


class StaticPredictor(Predictor):
    """Does around a static graph what its metadata asks of an application."""

    def __init__(self, runner: Runner, state: State, static: Static) -> None:
        super().__init__(state.config, state.targets == "classes", static.batch or _BATCH_IF_OPEN)
        self._runner = runner
        self._state = state
        self._input_size = static.size

    def _fit(self, pixels: np.ndarray) -> Fitted:
        resized_size = size_within(pixels, self._input_size, self.config.data)
        image = self._on_canvas(pixels, resized_size, self._input_size)
        return image._replace(canvas=image.canvas.round().astype(np.uint8))

    def _run(self, batch: Sequence[Fitted]) -> list[Prediction]:
        found = self._runner(np.stack([tile.canvas for tile in batch]))
        if "raw_detection_boxes" in found:
            found = self._choose(found["raw_detection_boxes"], found["raw_detection_scores"])
        predictions = []
        for row, tile in enumerate(batch):
            filled = np.divide(tile.resized_size, self._input_size)
            predictions.append(from_outputs(found, row, self._state, tile.original_size, filled))
        return predictions

    def _choose(self, boxes: np.ndarray, scores: np.ndarray) -> Outputs:
        """Chooses among a graph's raw outputs as its model would have.

        boxes: [images, regions, classes or 1, 4], or [images, regions, 4] from a model that needs
        no NMS; scores: [images, regions, classes].
        """
        height, width = self._input_size
        sizes = tf.constant([self._input_size] * len(boxes))
        in_pixels = boxes[..., SWAP_X_AND_Y] * np.array([width, height, width, height], np.float32)
        choose = best_detections if boxes.ndim == 3 else select_detections
        config = self.config.model.detections
        found = choose(tf.constant(in_pixels), tf.constant(scores), sizes, config)
        return as_outputs(found, sizes, self._state.class_ids)
