"""A model behind the Object Detection API's serving signature: from any image to its outputs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import tensorflow as tf

from hvd_detect.config.schema import DataConfig
from hvd_detect.data.loading.canvas import Size, serving_canvases
from hvd_detect.data.transforms.augment import resized_from_corner
from hvd_detect.errors import InputError
from hvd_detect.evaluation.predictions import Prediction
from hvd_detect.inference.predictor import (
    Fitted,
    Predictor,
    from_probabilities,
    in_original_pixels,
)
from hvd_detect.models.detections import Detections
from hvd_detect.models.model import Model
from hvd_detect.nn.context import ForwardContext
from hvd_detect.runs.checkpoints import State

Outputs = dict[str, tf.Tensor]
# From pixels to the signature's outputs. Only a static graph takes a batch.
Runner = Callable[[np.ndarray], Mapping[str, np.ndarray]]

IMAGE_INPUT = tf.TensorSpec([1, None, None, 3], tf.uint8, "input_tensor")
FITTED = tf.TensorSpec([1, None, None, 3], tf.float32, "fitted")
_Y_FIRST, _WHOLE = [1, 0, 3, 2], np.ones(2)


def serving_function(model: Model, state: State) -> tf.types.experimental.PolymorphicFunction:
    def serve(input_tensor: tf.Tensor) -> Outputs:
        image = fitted(input_tensor, state.config.data)
        on = partial(outputs_on, model, state)

        # A model has fixed shapes, so there is a branch for each canvas.
        def on_first_that_holds(canvases: list[Size]) -> Outputs:
            first, *rest = canvases
            if not rest:
                return on(first, image)
            return tf.cond(
                holds(first, image), partial(on, first, image), partial(on_first_that_holds, rest)
            )

        return on_first_that_holds(serving_canvases(state.config.data, state.canvas))

    return tf.function(serve, input_signature=[IMAGE_INPUT], autograph=False)


def checkpoint_runner(model: Model, state: State) -> Runner:
    """Answers as `serving_function` does, but traces only the canvases that it meets."""
    on = {
        canvas: tf.function(partial(outputs_on, model, state, canvas), [FITTED], autograph=False)
        for canvas in serving_canvases(state.config.data, state.canvas)
    }

    def run(pixels: np.ndarray) -> Outputs:
        image = fitted(tf.constant(pixels[None]), state.config.data)
        return next(on[canvas] for canvas in on if holds(canvas, image))(image)

    return run


def size_within(pixels: np.ndarray, canvas: Size, config: DataConfig) -> Size:
    """The size that an image gets on the one canvas of a static graph."""
    scale = min(np.divide(canvas, pixels.shape[:2]))
    height, width = (max(round(side * scale), 1) for side in pixels.shape[:2])
    return canvas if config.stretch else (height, width)


def fitted(image: tf.Tensor, config: DataConfig, within: Size | None = None) -> tf.Tensor:
    """The image, [1, height, width, 3], as floats at training's size, or shrunk to `within`."""
    source = tf.shape(image)[1:3]
    sides, short = tf.cast(source, tf.float32), config.short_side or config.size
    scale = tf.minimum(config.size / tf.reduce_max(sides), short / tf.reduce_min(sides))
    if within:
        scale = tf.minimum(scale, tf.reduce_min(within / sides))
    size = tf.maximum(tf.cast(tf.round(sides * scale), tf.int32), 1)
    size = tf.constant([short, config.size]) if config.stretch else size
    image = tf.cast(image, tf.float32)
    if config.resize.method == "corner":
        return resized_from_corner(image, size)
    # Bilinear sampling skips pixels beyond a halving, and ONNX's converter knows no antialiasing.
    for factor in (4, 2):
        image = tf.image.resize(image, tf.minimum(source, size * factor))
    return tf.floor(tf.image.resize(image, size) + 0.5)


def holds(canvas: Size, image: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all(tf.shape(image)[1:3] <= canvas)


def outputs_on(model: Model, state: State, canvas: Size, image: tf.Tensor) -> Outputs:
    """The signature's outputs for a `fitted` image, on that canvas."""
    padded = on_canvas(image, canvas, state.config.data)
    return outputs(model, padded, tf.shape(image)[1:3][None], state.class_ids)


def on_canvas(image: tf.Tensor, canvas: Size, config: DataConfig) -> tf.Tensor:
    (below, right), grey = tf.unstack(canvas - tf.shape(image)[1:3], 2), config.resize.padding
    padded = tf.pad(image, [[0, 0], [0, below], [0, right], [0, 0]], constant_values=grey)
    return tf.reshape(padded, [1, *canvas, 3])


def outputs(model: Model, canvases: tf.Tensor, sizes: tf.Tensor, ids: list[int]) -> Outputs:
    """The signature's outputs. sizes: [images, 2], each image's part of its canvas."""
    if model.spec.targets == "classes":
        return {"probabilities": model.probabilities(canvases)}
    return as_outputs(model.predict(canvases, sizes), sizes, ids)


def as_outputs(found: Detections, sizes: tf.Tensor, ids: list[int]) -> Outputs:
    is_real, sides = tf.cast(found.scores > 0, tf.float32), tf.cast(sizes, tf.float32)
    boxes = tf.gather(found.boxes, _Y_FIRST, axis=2) / tf.tile(sides, [1, 2])[:, None]
    result = {
        "detection_boxes": boxes * is_real[..., None],
        "detection_classes": tf.gather(tf.constant(ids, tf.float32), found.labels),
        "detection_scores": found.scores,
        "num_detections": tf.reduce_sum(is_real, 1),
    }
    if found.keypoints is not None:
        keypoints = found.keypoints * is_real[..., None, None]
        result["detection_keypoints"] = tf.gather(keypoints, [1, 0], axis=3) / sides[:, None, None]
        result["detection_keypoint_scores"] = keypoints[..., 2]
    return result if found.masks is None else result | {"detection_masks": found.masks}


def raw_outputs(model: Model, canvases: tf.Tensor, sizes: tf.Tensor) -> Outputs:
    """Every box and score from which the model would choose its detections."""
    with ForwardContext(portable=True).active() as context:
        model.predict(canvases, sizes)
    if context.candidates is None:
        raise InputError(
            f"--no-nms needs a detector whose predict() calls select_detections, and "
            f"{model.spec.title} does not. Leave it out."
        )
    boxes, scores = context.candidates
    boxes = tf.gather(boxes, _Y_FIRST, axis=-1) / tf.constant(
        [*canvases.shape[1:3]] * 2, tf.float32
    )
    return {"raw_detection_boxes": boxes, "raw_detection_scores": scores}


def from_outputs(
    outputs: Mapping[str, np.ndarray],
    row: int,
    state: State,
    size: Size,
    filled: np.ndarray = _WHOLE,
) -> Prediction:
    """One image's. It `filled` that fraction of the input's height and width."""
    found = {name: np.asarray(value)[row] for name, value in outputs.items()}
    if "probabilities" in found:
        return from_probabilities(found["probabilities"], size)
    label_of = {id: label for label, id in enumerate(state.class_ids)}
    labels = np.array([label_of[round(id)] for id in found["detection_classes"].tolist()])
    boxes, scores = found["detection_boxes"][:, _Y_FIRST], found["detection_scores"]
    keypoints = None
    if "detection_keypoints" in found:
        places, certainties = found["detection_keypoints"], found["detection_keypoint_scores"]
        keypoints = np.concatenate([places[..., ::-1], certainties[..., None]], -1)
    detections = Detections(boxes, scores, labels, found.get("detection_masks"), keypoints)
    prediction = in_original_pixels(detections, filled, size)
    boxes = prediction.boxes.clip(0, size[::-1] * 2)
    return prediction._replace(boxes=boxes).where((boxes[:, 2:] - boxes[:, :2]).min(axis=1) > 0)


def predict_with(runner: Runner, pixels: np.ndarray, state: State) -> Prediction:
    return from_outputs(runner(pixels), 0, state, (pixels.shape[0], pixels.shape[1]))


class SignaturePredictor(Predictor):
    """For a runner that takes one image of any size."""

    def __init__(self, runner: Runner, state: State) -> None:
        super().__init__(state.config, state.targets == "classes", batch_size=1)
        self._runner, self._state = runner, state

    def _fit(self, pixels: np.ndarray) -> Fitted:
        size = pixels.shape[0], pixels.shape[1]
        return Fitted(np.ascontiguousarray(pixels), size, size)

    def _run(self, batch: Sequence[Fitted]) -> list[Prediction]:
        return [predict_with(self._runner, each.canvas, self._state) for each in batch]
