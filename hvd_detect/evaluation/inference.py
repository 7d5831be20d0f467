"""Runs a model over a split, shared between the ranks, each image once."""

import numpy as np
import tensorflow as tf
from pycocotools import mask as coco_mask

from hvd_detect.config.schema import Config
from hvd_detect.data.canvas import Canvases
from hvd_detect.data.example import Split
from hvd_detect.data.pipeline import NO_AUGMENTATION, Order, load_batches
from hvd_detect.distributed.world import World
from hvd_detect.evaluation.predictions import Prediction
from hvd_detect.geometry.masks import paste_mask
from hvd_detect.models.detections import Detections
from hvd_detect.models.detector import Detector

_PIXELS_PER_BATCH = 2**19
_LARGEST_BATCH = 8


class Inference:
    def __init__(self, model: Detector, split: Split, config: Config, world: World) -> None:
        self.split, self._world = split, world
        self._predict = tf.function(model.predict, autograph=False, jit_compile=config.train.xla)
        self._canvases = Canvases(split.examples, config.data)
        self._size = int(np.clip(_PIXELS_PER_BATCH // config.data.size**2, 1, _LARGEST_BATCH))
        # The batches are fixed before they are dealt out, so no score depends on the world size.
        buckets = self._canvases.bucket_of
        batches = [
            members[start : start + self._size]
            for members in (np.flatnonzero(buckets == bucket) for bucket in np.unique(buckets))
            for start in range(0, len(members), self._size)
        ]
        self._batches = batches[world.rank :: world.size]

    def predict(self) -> list[Prediction]:
        """One prediction per example, in the split's order, on every rank."""
        loaded = load_batches(
            lambda: map(self._orders, self._batches),
            self._size,
            NO_AUGMENTATION,
            masks=False,
            threads=self._world.placement.threads,
        )
        own = {}
        for indices, batch in zip(self._batches, loaded, strict=True):
            with self._world.doing("predicting"):
                found = self._predict(batch.images, batch.sizes)
            for row, index in enumerate(indices.tolist()):
                detections = Detections(*(x if x is None else x.numpy()[row] for x in found))
                size = self.split.examples[index].size
                own[index] = in_original_pixels(detections, self._canvases.fitted[index], size)
        gathered = {index: each for part in self._world.gather(own) for index, each in part.items()}
        return [gathered[index] for index in range(len(self.split.examples))]

    def _orders(self, indices: np.ndarray) -> list[Order]:
        """A short batch is filled with repeats, whose results are dropped."""
        canvas = self._canvases.buckets[self._canvases.bucket_of[indices[0]]]
        return [
            Order(self.split.examples[index], self._canvases.fitted[index], canvas, slots=1)
            for index in np.resize(indices, self._size)
        ]


def in_original_pixels(found: Detections, fitted: np.ndarray, size: tuple[int, int]) -> Prediction:
    """`found` is one image's row, as arrays."""
    real = found.scores > 0
    boxes = found.boxes[real] * np.tile(np.divide(size, fitted)[::-1], 2)
    masks = []
    if found.masks is not None:
        masks = [
            coco_mask.encode(paste_mask(mask, box, size).view(np.uint8))
            for mask, box in zip(found.masks[real], boxes, strict=True)
        ]
    return Prediction(boxes, found.scores[real], found.labels[real], masks)
