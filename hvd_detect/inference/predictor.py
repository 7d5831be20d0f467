"""The one path from an image in memory to its detections, in tiles or whole."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from pycocotools import mask as coco_mask

from hvd_detect.config.schema import Config
from hvd_detect.data.loading.canvas import Size, fitted_size, serving_canvases
from hvd_detect.data.tiles import WHOLE_IMAGES_ONLY, tile_windows
from hvd_detect.data.transforms.augment import resize
from hvd_detect.errors import InputError
from hvd_detect.evaluation.predictions import Prediction
from hvd_detect.geometry.masks import paste_mask
from hvd_detect.inference.merging import merge_tiles, suppress_across_classes
from hvd_detect.models.detections import Detections
from hvd_detect.models.model import Model


class Fitted(NamedTuple):
    canvas: np.ndarray  # [height, width, 3], with the resized image at its top left
    fitted: Size  # of the resized image
    size: Size  # of the original


class Prepared(NamedTuple):
    windows: np.ndarray  # [tiles, 4]
    tiles: Iterable[Fitted]  # to be read once


class Predictor(ABC):
    def __init__(self, config: Config, classifies: bool, batch_size: int) -> None:
        if classifies and config.data.tile:
            raise InputError(WHOLE_IMAGES_ONLY)
        self.batch_size, self._data, self._classifies = batch_size, config.data, classifies
        self._detections = config.model.detections
        self.canvases = serving_canvases(self._data, None)  # images that share one make a batch

    @abstractmethod
    def _fit(self, pixels: np.ndarray) -> Fitted: ...

    @abstractmethod
    def _run(self, batch: Sequence[Fitted]) -> list[Prediction]:
        """batch: `batch_size` images on canvases of one shape."""

    def prepare(self, pixels: np.ndarray) -> Prepared:
        """What any thread can do ahead for an upright image."""
        windows = tile_windows(pixels.shape[:2], self._data)
        tiles = (self._fit(pixels[y0:y1, x0:x1]) for x0, y0, x1, y1 in windows.tolist())
        # All the tiles of a large image might not fit in memory.
        return Prepared(windows, list(tiles) if len(windows) == 1 else tiles)

    def predict(self, images: Sequence[Prepared]) -> list[Prediction]:
        tiles, found = chain.from_iterable(each.tiles for each in images), []
        while part := list(islice(tiles, self.batch_size)):
            found += self._in_batches(part)
        rest = iter(found)
        merged = [merge_tiles(list(islice(rest, len(x.windows))), x.windows) for x in images]
        if self._classifies or not self._detections.across_classes:
            return merged
        # A model does this within a tile, and an exported file may not do it at all.
        return [suppress_across_classes(each, self._detections.nms_iou) for each in merged]

    def _in_batches(self, tiles: Sequence[Fitted]) -> list[Prediction]:
        found: dict[int, Prediction] = {}
        for shape in dict.fromkeys(each.canvas.shape for each in tiles):
            indices = [index for index, each in enumerate(tiles) if each.canvas.shape == shape]
            # A short batch is filled with repeats, so that each canvas is compiled once.
            batch = [tiles[index] for index in np.resize(indices, self.batch_size)]
            found |= zip(indices, self._run(batch), strict=False)
        return [found[index] for index in range(len(tiles))]

    def _on_canvas(self, pixels: np.ndarray, fitted: Size, shape: Size) -> Fitted:
        """Resizes as training does."""
        with tf.device("CPU"):
            image = resize(tf.constant(pixels), fitted, self._data).numpy()
        canvas = np.full((*shape, 3), self._data.resize.padding, image.dtype)
        canvas[: fitted[0], : fitted[1]] = image
        return Fitted(canvas, fitted, (pixels.shape[0], pixels.shape[1]))


class ModelPredictor(Predictor):
    def __init__(
        self, model: Model, config: Config, usual_canvas: Size | None, batch_size: int = 1
    ) -> None:
        super().__init__(config, model.spec.targets == "classes", batch_size)
        self.canvases = serving_canvases(self._data, usual_canvas)
        forward = (lambda x, _: model.probabilities(x)) if self._classifies else model.predict
        self._forward = tf.function(forward, autograph=False, jit_compile=config.train.xla)

    def _fit(self, pixels: np.ndarray) -> Fitted:
        fitted = fitted_size((pixels.shape[0], pixels.shape[1]), self._data)
        shape = next(each for each in self.canvases if np.less_equal(fitted, each).all())
        return self._on_canvas(pixels, fitted, shape)

    def _run(self, batch: Sequence[Fitted]) -> list[Prediction]:
        canvases, sizes = np.stack([x.canvas for x in batch]), [x.fitted for x in batch]
        found = self._forward(tf.constant(canvases), tf.constant(sizes))
        return [
            from_probabilities(found.numpy()[row], size)
            if self._classifies
            else in_original_pixels(found.row(row), np.array(fitted), size)
            for row, (_, fitted, size) in enumerate(batch)
        ]


def in_original_pixels(found: Detections, fitted: np.ndarray, size: tuple[int, int]) -> Prediction:
    """One image's row of detections, scaled from its `fitted` size back to its own."""
    real = found.scores > 0
    boxes = found.boxes[real] * np.tile(np.divide(size, fitted)[::-1], 2)
    masks = []
    if found.masks is not None:
        masks = [
            coco_mask.encode(paste_mask(mask, box, size).view(np.uint8))
            for mask, box in zip(found.masks[real], boxes, strict=True)
        ]
    keypoints = None
    if found.keypoints is not None:
        keypoints = found.keypoints[real] * [*np.divide(size, fitted)[::-1], 1]
    return Prediction(boxes, found.scores[real], found.labels[real], masks, keypoints)


def from_probabilities(probabilities: np.ndarray, size: tuple[int, int]) -> Prediction:
    """A classifier's answer: every class, best first, as an object that covers the image."""
    labels = np.argsort(-probabilities, kind="stable")
    whole = np.tile([0.0, 0.0, *size[::-1]], (len(labels), 1))
    return Prediction(whole, probabilities[labels], labels, [])
