"""LiteRT (TensorFlow Lite), in builtin ops. A quantised model's layers come out in int8."""

from pathlib import Path

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils

from hvd_detect.data.loading.canvas import serving_canvases
from hvd_detect.models.model import Model
from hvd_detect.runs.checkpoints import State
from hvd_detect.serving.metadata import Metadata, as_texts, from_texts
from hvd_detect.serving.signature import Runner, fitted, on_canvas, outputs

# In the order that mobile apps expect.
_DETECTIONS = ("detection_boxes", "detection_classes", "detection_scores", "num_detections")


def input_size(state: State) -> tuple[int, int]:
    return serving_canvases(state.config.data, state.canvas)[0]


def write(model: Model, state: State, path: Path) -> None:
    size = input_size(state)

    def serve(image: tf.Tensor) -> list[tf.Tensor]:
        found = outputs(model, image, tf.constant([size]), list(range(model.classes)))
        return [found[name] for name in _names(state)]

    function = tf.function(serve, autograph=False).get_concrete_function(
        tf.TensorSpec([1, *size, 3], tf.uint8, "image")
    )
    # Without a trackable object, the outputs keep their order.
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
    if model.config.quantisation.enabled:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    path.write_bytes(converter.convert())


def add_metadata(path: Path, metadata: Metadata) -> None:
    whole = flatbuffer_utils.read_model(str(path))
    for name, text in as_texts(metadata).items():
        whole.metadata = [*(whole.metadata or ()), schema.MetadataT(name, len(whole.buffers))]
        whole.buffers.append(schema.BufferT(np.frombuffer(text.encode(), np.uint8)))
    flatbuffer_utils.write_model(whole, str(path))


def read_metadata(path: Path) -> Metadata:
    whole = flatbuffer_utils.read_model(str(path))
    entries = whole.metadata or ()
    return from_texts({x.name.decode(): bytes(whole.buffers[x.buffer].data) for x in entries})


def open_runner(path: Path, state: State) -> Runner:
    interpreter, size = Interpreter(str(path)), input_size(state)
    interpreter.allocate_tensors()
    (source,), results = interpreter.get_input_details(), interpreter.get_output_details()

    def run(pixels: np.ndarray) -> dict[str, np.ndarray]:
        image = fitted(tf.constant(pixels[None]), state.config.data, within=size)
        padded = on_canvas(image, size, state.config.data).numpy()
        interpreter.set_tensor(source["index"], padded.round().astype(np.uint8))
        interpreter.invoke()
        values = (interpreter.get_tensor(each["index"]) for each in results)
        found = dict(zip(_names(state), values, strict=True))
        if "detection_keypoints" in found:
            found["detection_keypoints"] *= np.divide(size, image.shape[1:3])
        if "detection_boxes" in found:
            growth = np.tile(np.divide(size, image.shape[1:3]), 2)
            found["detection_boxes"] = np.minimum(found["detection_boxes"] * growth, 1)
            found["detection_classes"] = np.take(
                state.class_ids, found["detection_classes"].astype(int)
            )
        return found

    return run


def _names(state: State) -> tuple[str, ...]:
    if state.targets == "keypoints":
        return (*_DETECTIONS, "detection_keypoints", "detection_keypoint_scores")
    return ("probabilities",) if state.targets == "classes" else _DETECTIONS
