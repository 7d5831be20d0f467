"""Runs a model over a split, shared between the ranks, each image once."""

import numpy as np
import tensorflow as tf

from hvd_detect.config.schema import Config, DataConfig
from hvd_detect.data.example import Split
from hvd_detect.data.images import load_picture
from hvd_detect.data.loading.batching import load_batches, unaugmented
from hvd_detect.data.loading.canvas import Canvases
from hvd_detect.data.loading.fetching import LoadRequest
from hvd_detect.data.loading.unreadable import Unreadable
from hvd_detect.data.problems import DataError
from hvd_detect.distributed.world import World
from hvd_detect.evaluation.predictions import Prediction
from hvd_detect.inference.predictor import ModelPredictor, Predictor, in_original_pixels
from hvd_detect.models.model import Model
from hvd_detect.system import console

_CPU_PIXELS, _GPU_PIXELS = 2**19, 2**22  # in a batch
_LARGEST_BATCH = 8


class Inference:
    def __init__(self, model: Model, split: Split, config: Config, world: World) -> None:
        self.split, self._world = split, world
        self._data = unaugmented(config.data)
        self._predict = tf.function(model.predict, autograph=False, jit_compile=config.train.xla)
        self._canvases = Canvases(split.examples.sizes, config.data)
        self._size = batch_size(config.data, world)
        self._batches = fixed_batches(self._canvases, self._size)[world.rank :: world.size]
        self._tiled = ModelPredictor(model, config, None, self._size) if config.data.tile else None

    def predict(self) -> tuple[Split, list[Prediction]]:
        """The images that could be read, and a prediction for each, on every rank."""
        if self._tiled:
            return predict_each(self.split, self._tiled, self._data, self._world)
        loaded = load_batches(
            lambda number: self._requests(self._batches[number]),
            len(self._batches),
            self._data,
            masks=False,
            threads=self._world.placement.threads,
        )
        local: dict[int, Prediction | str] = {}
        for indices, (batch, faults) in zip(self._batches, loaded, strict=True):
            with self._world.doing("predicting"):
                found = self._predict(batch.images, batch.sizes)
            for row, index in enumerate(indices.tolist()):
                fitted, size = self._canvases.fitted[index], self.split.examples[index].size
                local[index] = faults.get(row) or in_original_pixels(found.row(row), fitted, size)
        return gather_predictions(self.split, local, self._data.max_unreadable, self._world)

    def _requests(self, indices: np.ndarray) -> list[LoadRequest]:
        """A batch's requests. A short one is filled with repeats, whose results are dropped."""
        canvas = self._canvases.buckets[self._canvases.bucket_of[indices[0]]]
        return [
            LoadRequest(self.split.examples[index], self._canvases.fitted[index], canvas, slots=1)
            for index in np.resize(indices, self._size)
        ]


def predict_each(
    split: Split, predictor: Predictor, config: DataConfig, world: World
) -> tuple[Split, list[Prediction]]:
    """As `Inference.predict`, but without the loader: for tiles, and for exported files."""
    local: dict[int, Prediction | str] = {}
    size, count = 1 if config.tile else predictor.batch_size, len(split.examples)
    for start in range(world.rank * size, count, world.size * size):
        with world.doing("predicting"):
            read = {}
            for index in range(start, min(start + size, count)):
                try:
                    read[index] = predictor.prepare(np.asarray(load_picture(split.examples[index])))
                except DataError as error:
                    local[index] = str(error)
            local |= zip(read, predictor.predict(list(read.values())), strict=True)
    return gather_predictions(split, local, config.max_unreadable, world)


def batch_size(config: DataConfig, world: World) -> int:
    pixels = _GPU_PIXELS if world.placement.gpu else _CPU_PIXELS
    return int(np.clip(pixels // config.size**2, 1, _LARGEST_BATCH))


def fixed_batches(canvases: Canvases, size: int) -> list[np.ndarray]:
    """Batches of images that share a canvas. No result depends on how they are dealt to ranks."""
    buckets = canvases.bucket_of
    return [
        members[start : start + size]
        for members in (np.flatnonzero(buckets == bucket) for bucket in np.unique(buckets))
        for start in range(0, len(members), size)
    ]


def gather_predictions(
    split: Split, local: dict[int, Prediction | str], most_unreadable: float, world: World
) -> tuple[Split, list[Prediction]]:
    gathered = {index: each for part in world.gather(local) for index, each in part.items()}
    results = [gathered[index] for index in range(len(split.examples))]
    faults = [each for each in results if isinstance(each, str)]
    unreadable = Unreadable(len(split.examples), most_unreadable)
    for fault in unreadable.add(faults, position=0) if faults else ():
        if world.is_chief:
            console.warn(f"{fault} It is left out of the scores.")
    unreadable.stop_if_too_many()
    was_read = np.array([isinstance(each, Prediction) for each in results])
    return split.where(was_read), [x for x in results if isinstance(x, Prediction)]
