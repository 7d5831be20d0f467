"""What an exported file says of itself: enough to use it without the files beside it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from hvd_detect.config.keys import PATH_KEYS, flatten, updated
from hvd_detect.config.loading import make_config
from hvd_detect.config.schema import DataConfig
from hvd_detect.data.data_state import without_names
from hvd_detect.data.formats.layouts import SHAPES
from hvd_detect.data.loading.canvas import Size
from hvd_detect.runs.checkpoints import Progress, State

Metadata = dict[str, Any]

_KEYS = "classes", "class_ids", "threshold", "preprocessing", "keypoints", "decoding", "hvd_detect"
# The metadata holds the settings whose keys start so. None of them is a path.
_SETTINGS = (
    "data.size",
    "data.short_side",
    "data.stretch",
    "data.resize.",
    "data.pixel_range",
    "data.tile",
    "model.detections.",
    "model.keypoints.",
)


class Static(NamedTuple):
    """The one shape of input that a static graph takes."""

    size: Size
    batch: int | None = 1  # None lets the graph take any number of images
    nms: bool = True


def describe_export(state: State, threshold: float, static: Static | None) -> Metadata:
    """Returns an export's metadata. A file that is not `static` resizes images itself."""
    settings = {
        key: value for key, value in flatten(state.config).items() if key.startswith(_SETTINGS)
    }
    return {
        "classes": state.classes,
        "class_ids": state.class_ids,
        "threshold": threshold,
        "preprocessing": _preprocessing(state.config.data, static),
        "keypoints": state.config.model.keypoints.names or (),
        # Only our own commands read this part.
        "hvd_detect": {
            "targets": state.targets,
            "canvas": state.canvas,
            "static": static,
            "settings": settings,
        },
    }


def _preprocessing(data: DataConfig, static: Static | None) -> Metadata:
    """Says what an application must do to an image before it gives it to the file."""
    steps: Metadata = {"pixels": "uint8 RGB, [images, height, width, 3]", "resize": "none"}
    if data.pixel_range:
        steps["pixel_range"] = data.pixel_range
    if static:
        steps["height"], steps["width"] = static.size
        if data.stretch:
            steps["resize"] = "stretch"
        else:
            steps["resize"] = "fit"
            steps["padding"] = data.resize.padding
    if data.tile:
        steps["tile"] = data.tile
        steps["tile_overlap"] = data.tile_overlap
    return steps


def without_private(state: State) -> State:
    """Returns the state as it may be handed on: with no path, and with no name of an image."""
    config = state.config
    paths: dict[str, Any] = dict.fromkeys(PATH_KEYS) | {"model.weights": "none"}
    if config.data.path == SHAPES and not (config.data.more or config.data.val):
        paths["data.path"] = SHAPES
    # The options of a user's own model may hold anything, and an export runs without them.
    config = replace(config, model=replace(config.model, options={}))
    return replace(
        state,
        config=updated(config, paths),
        held_out=(),
        config_file=None,
        datasets=(),
        # By these checksums, `evaluate` and a fine-tuning recognise the training images.
        trained_on=without_names(state.trained_on),
    )


def state_of(metadata: Metadata) -> State:
    """Rebuilds as much of the checkpoint's state as predicting needs."""
    ours = metadata["hvd_detect"]
    # JSON has turned each tuple into a list.
    settings = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in ours["settings"].items()
    }
    return State(
        progress=Progress(),
        config=make_config(settings),
        classes=tuple(metadata["classes"]),
        label_of_id={str(id): label for label, id in enumerate(metadata["class_ids"])},
        batch_per_rank=None,
        order_checksum=None,
        targets=ours["targets"],
        canvas=tuple(ours["canvas"]) if ours["canvas"] else None,
    )


def static_of(metadata: Metadata) -> Static | None:
    """Returns the shape that the file takes, if it is a static graph."""
    stored = metadata.get("hvd_detect", {}).get("static")
    if not stored:
        return None
    (height, width), batch, nms = stored
    return Static((height, width), batch, nms)


def label_lines(classes: Sequence[str]) -> str:
    """Returns the text of a label file that has one line for each class."""
    return "".join(" ".join(name.splitlines()) + "\n" for name in classes)


def as_texts(metadata: Metadata) -> dict[str, str]:
    """Encodes each entry as JSON, for a format whose metadata are texts."""
    return {key: json.dumps(value) for key, value in metadata.items()}


def from_texts(texts: Mapping[str, str | bytes]) -> Metadata:
    """Decodes our entries, and passes over any that other tools have added."""
    return {key: json.loads(text) for key, text in texts.items() if key in _KEYS}
