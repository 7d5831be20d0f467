"""Predicts on one split again and again, as training does with its validation data."""

from hvd_detect.config.schema import Config
from hvd_detect.data.example import Split
from hvd_detect.distributed.world import World
from hvd_detect.inference.prediction import Prediction
from hvd_detect.inference.predictor import ModelPredictor, batch_size_for
from hvd_detect.models.model import Model


class Inference:
    """Binds a model's predictor to one split."""

    def __init__(self, model: Model, split: Split, config: Config, world: World) -> None:
        self.split = split
        self._world = world
        self._predictor = ModelPredictor(model, config, None, batch_size_for(config.data, world))

    def predict(self) -> tuple[Split, list[Prediction]]:
        """Gives every rank the images that could be read, and a prediction for each."""
        return self._predictor.predict_split(self.split, self._world)
