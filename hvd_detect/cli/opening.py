"""Opens the model that a command's RUN names. Importing this file does not load TensorFlow."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from hvd_detect.errors import InputError
from hvd_detect.system.quiet_tensorflow import prepare_for_saved_models

if TYPE_CHECKING:
    from hvd_detect.inference.opened_model import OpenedModel


def prepare_to_open(names: Iterable[Path]) -> None:
    """Sets TensorFlow up for these models. A command calls this before TensorFlow loads."""
    if any((name / "saved_model.pb").exists() for name in names):
        prepare_for_saved_models()


def open_model(name: Path, best: bool = False) -> "OpenedModel":
    """Opens an export, pretrained:NAME, another library's detector, a run or a checkpoint.

    `best` asks for a run's best checkpoint in place of its last. Opening may download weights,
    so it is rank 0's work.
    """
    from hvd_detect.inference.opened_model import CheckpointModel, open_checkpoint
    from hvd_detect.runs.stored_model import StoredModel
    from hvd_detect.serving.exported import Exported, ExportedModel
    from hvd_detect.weights.pretrained.opening import is_published, open_published

    if file := Exported.at(name):
        if best:
            raise InputError(f"{name} is exported, so --best does not apply. Give that to export.")
        return ExportedModel(file, file.read_state())
    if is_published(name):
        converted = open_published(name).as_trained()
        return CheckpointModel(StoredModel.of(converted, best))
    return open_checkpoint(name, best)
