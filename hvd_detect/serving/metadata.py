"""What an exported file says of itself: enough to use it without the files beside it."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from hvd_detect.config.keys import PATH_KEYS, flatten, updated
from hvd_detect.config.loading import make_config
from hvd_detect.data.formats.layouts import SHAPES
from hvd_detect.data.loading.canvas import Size
from hvd_detect.runs.checkpoints import Progress, State

Metadata = dict[str, Any]

_KEYS = "classes", "class_ids", "threshold", "preprocessing", "keypoints", "hvd_detect"
# No path is among these.
_SETTINGS = (
    *("data.size", "data.short_side", "data.stretch", "data.resize.", "data.tile"),
    *("model.detections.", "model.keypoints."),
)


class Static(NamedTuple):
    """The one shape of input that a static graph takes."""

    size: Size
    batch: int | None = 1  # None leaves it open
    nms: bool = True


def describe_export(
    state: State, threshold: float, input_size: Size | None, static: Static | None
) -> Metadata:
    """A file without an `input_size` resizes images itself."""
    data = state.config.data
    preprocessing: Metadata = {"pixels": "uint8 RGB, [images, height, width, 3]", "resize": "none"}
    if input_size:
        preprocessing |= {"height": input_size[0], "width": input_size[1]}
        preprocessing["resize"] = "stretch" if data.stretch else "fit"
        preprocessing |= {} if data.stretch else {"padding": data.resize.padding}
    if data.tile:
        preprocessing |= {"tile": data.tile, "tile_overlap": data.tile_overlap}
    settings = {key: x for key, x in flatten(state.config).items() if key.startswith(_SETTINGS)}
    own = {"targets": state.targets, "canvas": state.canvas, "static": static, "settings": settings}
    keypoints = state.config.model.keypoints.names or ()
    values = state.classes, state.class_ids, threshold, preprocessing, keypoints, own
    return dict(zip(_KEYS, values, strict=True))


def without_private(state: State) -> State:
    """The state as it may be handed on: with no path, and with no name of an image."""
    config = state.config
    paths: dict[str, Any] = dict.fromkeys(PATH_KEYS) | {"model.weights": "none"}
    if config.data.path == SHAPES and not (config.data.more or config.data.val):
        paths["data.path"] = SHAPES
    # The options of a user's own model may hold anything, and an export runs without them.
    config = replace(config, model=replace(config.model, options={}))
    return replace(state, config=updated(config, paths), held_out=(), config_file=None)


def state_of(metadata: Metadata) -> State:
    """As much of the checkpoint's state as predicting needs."""
    own, ids = metadata["hvd_detect"], metadata["class_ids"]
    return State(
        Progress(),
        make_config(
            {k: tuple(v) if isinstance(v, list) else v for k, v in own["settings"].items()}
        ),
        tuple(metadata["classes"]),
        {str(id): label for label, id in enumerate(ids)},
        batch_per_rank=None,
        order_checksum=None,
        targets=own["targets"],
        canvas=own["canvas"] and tuple(own["canvas"]),
    )


def static_of(metadata: Metadata) -> Static | None:
    if not (stored := metadata.get("hvd_detect", {}).get("static")):
        return None
    (height, width), batch, nms = stored
    return Static((height, width), batch, nms)


def as_texts(metadata: Metadata) -> dict[str, str]:
    return {key: json.dumps(value) for key, value in metadata.items()}


def from_texts(texts: Mapping[str, str | bytes]) -> Metadata:
    """Other tools may have added entries of their own."""
    return {key: json.loads(text) for key, text in texts.items() if key in _KEYS}
