"""What each importer of a whole detector returns."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from hvd_detect.config.loading import Settings, make_config, settings_from
from hvd_detect.config.schema import Config
from hvd_detect.models.registry import resolve_model, spec_of
from hvd_detect.runs.checkpoints import Progress, State
from hvd_detect.runs.stored_model import PORTABLE, StoredModel
from hvd_detect.weights.pytorch import Arrays

# Its statistics come with it, and its backbone needs no weights of its own.
_WHOLE = {"model.weights": "none", "model.norm": "frozen", "model.frozen_stages": 2}
_WHOLE |= {"model.backbone_padding": "exact"}


class ConvertedModel(NamedTuple):
    settings: Mapping[str, object]  # its architecture, and the size of its images
    classes: dict[int, str]  # by id, in the order of the arrays
    arrays: Arrays  # under our names, and in our layouts


class PretrainedSource(NamedTuple):
    """A converted detector without its arrays, so that it is cheap to send to the ranks."""

    name: str
    settings: Settings
    classes: dict[int, str]
    convert: Callable[[], ConvertedModel]

    @staticmethod
    def of(name: str, convert: Callable[[], ConvertedModel]) -> "PretrainedSource":
        settings, classes, _ = convert()
        checked = settings_from(_WHOLE | dict(settings), f"{name}, as converted")
        return PretrainedSource(name, checked, classes, convert)

    @property
    def config(self) -> Config:
        config = make_config(self.settings | PORTABLE)
        return replace(config, model=resolve_model(config.model, config.model))

    def read_weights(self) -> Arrays:
        return self.convert().arrays

    def as_trained(self) -> StoredModel:
        config, labels = self.config, {str(id): label for label, id in enumerate(self.classes)}
        names, targets = tuple(self.classes.values()), spec_of(config.model).targets
        state = State(Progress(), config, names, labels, None, None, targets)
        return StoredModel(self.name, state, self.read_weights)
