"""LiteRT (TensorFlow Lite), in builtin ops. A quantised model's layers come out in int8."""

from pathlib import Path

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils

from hvd_detect.models.model import Model
from hvd_detect.runs.checkpoints import State
from hvd_detect.serving.metadata import Metadata, as_texts, from_texts
from hvd_detect.serving.signature import (
    Runner,
    fit_image,
    on_canvas,
    signature_outputs,
    usual_canvas_of,
)

# Mobile apps expect the outputs in this order.
_DETECTIONS = ("detection_boxes", "detection_classes", "detection_scores", "num_detections")


def write(model: Model, state: State, path: Path) -> None:
    """Writes a file that takes one image on the usual canvas, and numbers its classes from 0."""
    size = usual_canvas_of(state)

    def serve(image: tf.Tensor) -> list[tf.Tensor]:
        found = signature_outputs(model, image, tf.constant([size]), list(range(model.classes)))
        return [found[name] for name in _output_names(state)]

    function = tf.function(serve, autograph=False).get_concrete_function(
        tf.TensorSpec([1, *size, 3], tf.uint8, "image")
    )
    # Without a trackable object, the outputs keep their order.
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
    if model.config.quantisation.enabled:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    path.write_bytes(converter.convert())


def add_metadata(path: Path, metadata: Metadata) -> None:
    flatbuffer = flatbuffer_utils.read_model(str(path))
    entries = list(flatbuffer.metadata or ())
    for name, text in as_texts(metadata).items():
        # An entry holds the number of the buffer that has its text.
        entries.append(schema.MetadataT(name, len(flatbuffer.buffers)))
        flatbuffer.buffers.append(schema.BufferT(np.frombuffer(text.encode(), np.uint8)))
    flatbuffer.metadata = entries
    flatbuffer_utils.write_model(flatbuffer, str(path))


def read_metadata(path: Path) -> Metadata:
    flatbuffer = flatbuffer_utils.read_model(str(path))
    texts = {
        entry.name.decode(): bytes(flatbuffer.buffers[entry.buffer].data)
        for entry in flatbuffer.metadata or ()
    }
    return from_texts(texts)


def open_runner(path: Path, state: State) -> Runner:
    """Returns a runner that does around the file what the other formats do within theirs."""
    canvas = usual_canvas_of(state)
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    (input_details,) = interpreter.get_input_details()
    output_details = interpreter.get_output_details()

    def run(pixels: np.ndarray) -> dict[str, np.ndarray]:
        image = fit_image(tf.constant(pixels[None]), state.config.data, within=canvas)
        padded = on_canvas(image, canvas, state.config.data).numpy()
        interpreter.set_tensor(input_details["index"], padded.round().astype(np.uint8))
        interpreter.invoke()
        values = (interpreter.get_tensor(details["index"]) for details in output_details)
        found = dict(zip(_output_names(state), values, strict=True))

        # The file gives fractions of the canvas, and the signature fractions of the image.
        growth = np.divide(canvas, image.shape[1:3])
        if "detection_keypoints" in found:
            found["detection_keypoints"] *= growth
        if "detection_boxes" in found:
            found["detection_boxes"] = np.minimum(found["detection_boxes"] * np.tile(growth, 2), 1)
            labels = found["detection_classes"].astype(int)
            found["detection_classes"] = np.take(state.class_ids, labels)
        return found

    return run


def _output_names(state: State) -> tuple[str, ...]:
    if state.targets == "classes":
        return ("probabilities",)
    if state.targets == "keypoints":
        return (*_DETECTIONS, "detection_keypoints", "detection_keypoint_scores")
    return _DETECTIONS
