"""One safetensors file to hand over, from which hvd_detect predicts, exports and fine-tunes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from hvd_detect.config.keys import PATH_KEYS
from hvd_detect.config.loading import ConfigFile
from hvd_detect.runs.checkpoints import State, write_checkpoint_file
from hvd_detect.runs.stored_model import StoredModel
from hvd_detect.serving.metadata import without_private
from hvd_detect.system.private_paths import without_folders


def write(trained: StoredModel, path: Path) -> None:
    """Writes the weights to predict with, and checks that the file alone gives the model."""
    state = _shareable(trained.state)
    write_checkpoint_file(path, state, trained.read_weights(), trained.threshold)
    StoredModel.of(path).load_model()


def _shareable(state: State) -> State:
    """Returns the state without what is private, but with all that builds and tunes the model."""
    public = without_private(state)
    options = {name: _without_paths(value) for name, value in state.config.model.options.items()}
    model = replace(public.config.model, options=options)
    return replace(
        public,
        config=replace(public.config, model=model),
        config_file=_shareable_config_file(state.config_file),
    )


def _shareable_config_file(description: dict[str, Any] | None) -> dict[str, Any] | None:
    if not (description and ConfigFile.can_read(description)):
        # A pipeline config has paths all over its text.
        return None
    own = {
        key: _without_paths(value)
        for key, value in description["own"].items()
        if key not in PATH_KEYS
    }
    return description | {"own": own}


def _without_paths(value: str | list[str]) -> str | list[str]:
    if isinstance(value, str):
        return without_folders(value)
    return [without_folders(item) for item in value]
