"""One interface over everything that a command's RUN can name.

`CheckpointModel` stands for weights that our own code runs: a run, one of its checkpoints, or
another library's detector. `serving.exported.ExportedModel` stands for an exported file.
`cli.opening.open_model` chooses between the two.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from hvd_detect.config.loading import Settings, make_config
from hvd_detect.distributed.devices import keep_float32_exact
from hvd_detect.distributed.placement import automatic_settings
from hvd_detect.distributed.world import World
from hvd_detect.inference.predictor import ModelPredictor, Predictor, batch_size_for
from hvd_detect.runs.checkpoints import State
from hvd_detect.runs.stored_model import StoredModel

# `predict` lists detections down to this score, even where its threshold is higher.
_LEAST_LISTED_SCORE = 0.05


class OpenedModel(ABC):
    """A trained model whose state has been read, and whose weights have not been loaded yet.

    Rank 0 opens it and sends it to the other ranks, so it can be pickled. Each `for_` method
    applies the user's overrides for one purpose, and refuses those that cannot apply.
    """

    state: State
    checkpoint: Path | None = None  # the checkpoint's folder, if the model is one of a run

    @property
    @abstractmethod
    def threshold(self) -> float | None:
        """The score at which the model has its best F1, or None if that was never measured."""

    @abstractmethod
    def for_predicting(self, overrides: Settings, threshold: float | None = None) -> "OpenedModel":
        """Sets the model up to run anywhere, and to give the scores down to any `threshold`."""

    @abstractmethod
    def for_scoring(self, overrides: Settings, world: World) -> "OpenedModel":
        """Sets the model and this rank up to compute as in training, as far as devices allow."""

    @abstractmethod
    def for_exporting(self, overrides: Settings) -> StoredModel:
        """Returns the weights and the settings from which to write an export."""

    @abstractmethod
    def load_predictor(self, world: World | None = None) -> Predictor:
        """Loads the weights. With a `world`, every rank must make this call."""


# Opens the model with a name. The second argument asks for a run's best checkpoint.
Opener = Callable[[Path, bool], OpenedModel]


class CheckpointModel(OpenedModel):
    """A checkpoint of ours, or another library's detector that has been converted to one."""

    def __init__(self, stored: StoredModel) -> None:
        self.stored = stored
        self.state = stored.state
        self.checkpoint = stored.checkpoint

    @property
    def threshold(self) -> float | None:
        return self.stored.threshold

    def for_predicting(self, overrides: Settings, threshold: float | None = None) -> OpenedModel:
        if threshold is not None:
            least_score = min(_LEAST_LISTED_SCORE, threshold)
            overrides = {"model.detections.min_score": least_score} | overrides
        return CheckpointModel(StoredModel.read(self.stored, False, overrides))

    def for_scoring(self, overrides: Settings, world: World) -> OpenedModel:
        trained = self.state.config
        given = {key: value for key, value in overrides.items() if value != "auto"}
        automatic = automatic_settings(world.placements, make_config(given, trained).model)
        # The precision that suited the GPUs in training may be slow or missing on a CPU.
        suits_devices = (
            bool(world.placement.gpu) or trained.train.precision == automatic["train.precision"]
        )
        if trained.train.precision == "float32" or not suits_devices:
            automatic["train.precision"] = "float32"
        config = make_config(automatic | given, trained)
        keep_float32_exact(config.train.precision)
        # As in training, the canvases follow from the images that are scored.
        state = replace(self.state, config=config, canvas=None)
        return CheckpointModel(replace(self.stored, state=state))

    def for_exporting(self, overrides: Settings) -> StoredModel:
        return StoredModel.read(self.stored, False, overrides)

    def load_predictor(self, world: World | None = None) -> Predictor:
        config = self.state.config
        if world is None:
            return ModelPredictor(self.stored.load_model(), config, self.state.canvas)
        model = self.stored.new_model()
        self.stored.restore_on_all_ranks(model, world)
        return ModelPredictor(model, config, self.state.canvas, batch_size_for(config.data, world))


def open_checkpoint(run: Path, best: bool = False) -> CheckpointModel:
    """Opens a run's last or best checkpoint, or a checkpoint's own folder."""
    return CheckpointModel(StoredModel.of(run, best))
