"""The one path from an image to its detections, for `predict` and for `api.Predictor`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hvd_detect.data.loading.canvas import Size, fitted_size, serving_canvases
from hvd_detect.data.transforms.augment import resize
from hvd_detect.evaluation.inference import from_probabilities, in_original_pixels
from hvd_detect.evaluation.predictions import Prediction
from hvd_detect.models.model import Model
from hvd_detect.stored.checkpoints import State


class Prepared(NamedTuple):
    canvas: np.ndarray  # [height, width, 3], with the resized image at its top left
    fitted: Size  # of the resized image
    size: Size  # of the original


class Predictor:
    def __init__(self, model: Model, state: State, batch_size: int = 1) -> None:
        self._data, self._batch_size = state.config.data, batch_size
        self.canvases = serving_canvases(self._data, state.canvas)
        self._classifies = state.targets == "classes"
        forward = (lambda x, _: model.probabilities(x)) if self._classifies else model.predict
        self._forward = tf.function(forward, autograph=False, jit_compile=state.config.train.xla)

    def prepare(self, pixels: np.ndarray) -> Prepared:
        """Resizes an upright image as training does, onto the first canvas that holds it."""
        size = pixels.shape[0], pixels.shape[1]
        fitted = fitted_size(size, self._data)
        with tf.device("CPU"):
            image = resize(tf.constant(pixels), fitted, self._data).numpy()
        shape = next(each for each in self.canvases if np.less_equal(fitted, each).all())
        canvas = np.full((*shape, 3), self._data.resize.padding, image.dtype)
        canvas[: fitted[0], : fitted[1]] = image
        return Prepared(canvas, fitted, size)

    def predict(self, images: Sequence[Prepared]) -> list[Prediction]:
        """A prediction for each of up to `batch_size` images."""
        predictions = {}
        for shape in dict.fromkeys(each.canvas.shape for each in images):
            indices = [index for index, each in enumerate(images) if each.canvas.shape == shape]
            # A short batch is filled with repeats, so that each canvas is compiled once.
            batch = [images[index] for index in np.resize(indices, self._batch_size)]
            canvases, sizes = np.stack([x.canvas for x in batch]), [x.fitted for x in batch]
            found = self._forward(tf.constant(canvases), tf.constant(sizes))
            for row, index in enumerate(indices):
                _, fitted, size = images[index]
                predictions[index] = (
                    from_probabilities(found.numpy()[row], size)
                    if self._classifies
                    else in_original_pixels(found.row(row), np.array(fitted), size)
                )
        return [predictions[index] for index in range(len(images))]
