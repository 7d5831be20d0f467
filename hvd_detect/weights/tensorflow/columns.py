"""Brings the last layers of the Object Detection API's models into our order of outputs.

Such a layer's outputs are a group of columns for each anchor. Theirs have y before x, the
background before the classes, and a column for every id of a label map. `ids` are always the ids of
our model's classes, in their order. A layer that has another number of outputs comes back empty.
"""

from collections.abc import Sequence

import numpy as np

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.geometry.anchors import anchors_per_cell
from hvd_detect.weights.tensorflow.checkpoint import Layer, Layers

_X_FIRST = [1, 0, 3, 2]
_BACKGROUND = 0
# For each of our groups of columns, its number among theirs.
_Order = Sequence[int] | np.ndarray


def ssd_outputs(
    boxes: Layer, classes: Layer, config: ModelConfig, ids: Sequence[int], level: int | None = None
) -> Layers:
    """Returns SSD's last layers: those of one `level`, or those that all levels share."""
    ssd = config.ssd
    anchors = _anchor_order(config) if ssd.has_pyramid else np.arange(_outputs(boxes) // 4)
    our_classes: Layer = {}
    if ssd.form == "efficientdet":
        # The zoo's EfficientDets have no column for the background, but one's own may have it.
        our_classes = without_background(classes, ids, anchors)
    if not our_classes:
        our_classes = _from_background_first(classes, ids, anchors, keep_background=ssd.has_softmax)
    suffix = "" if level is None else f"/level{level}"
    return {
        # A separable layer's depthwise kernel is a layer of its own here.
        f"head/before_boxes{suffix}": boxes,
        f"head/before_classes{suffix}": classes,
        f"head/boxes{suffix}": _take_columns(boxes, anchors, width=4, columns=_X_FIRST),
        f"head/classes{suffix}": our_classes,
    }


def rpn_outputs(boxes: Layer, scores: Layer, config: ModelConfig) -> Layers:
    anchors = _anchor_order(config)
    background = _take_columns(scores, anchors, width=2, columns=[_BACKGROUND])
    objects = _take_columns(scores, anchors, width=2, columns=[1])
    return {
        "rpn/boxes": _take_columns(boxes, anchors, width=4, columns=_X_FIRST),
        # A softmax of two is the sigmoid of their difference.
        "rpn/objectness": {name: objects[name] - background[name] for name in objects},
    }


def box_head_outputs(
    boxes: Layer, classes: Layer, config: ModelConfig, ids: Sequence[int], parts: int = 1
) -> Layers:
    """Returns a box head's last layers. R-FCN's have a group for each of a region's `parts`."""
    groups = range(parts)
    if config.box_head.per_class:
        columns = [4 * (id - 1) + column for id in ids for column in _X_FIRST]
        our_boxes = _take_columns(boxes, groups, width=4 * max(ids), columns=columns)
    else:
        our_boxes = _take_columns(boxes, groups, width=4, columns=_X_FIRST)
    return {
        "box_head/boxes": our_boxes,
        "box_head/classes": _from_background_first(classes, ids, groups, keep_background=True),
    }


def without_background(layer: Layer, ids: Sequence[int], groups: _Order = (0,)) -> Layer:
    """Takes our classes' columns from a layer whose first column is that of id 1."""
    if min(ids) <= 0:
        return {}
    return _take_columns(layer, groups, width=max(ids), columns=[id - 1 for id in ids])


def x_first(layer: Layer) -> Layer:
    """Swaps the columns of a layer that gives pairs of y and x."""
    pairs = range(_outputs(layer) // 2)
    return _take_columns(layer, pairs, width=2, columns=[1, 0])


def _anchor_order(config: ModelConfig) -> np.ndarray:
    """Returns their number for each of our anchors.

    Theirs run through the scales first, and ours through the ratios.
    """
    count = anchors_per_cell(config.anchors)
    return np.arange(count).reshape(len(config.anchors.ratios), -1).T.ravel()


def _from_background_first(
    layer: Layer, ids: Sequence[int], groups: _Order, keep_background: bool
) -> Layer:
    """Takes our classes' columns, and perhaps the background's after them."""
    columns = [*ids, _BACKGROUND] if keep_background else ids
    return _take_columns(layer, groups, width=max(ids) + 1, columns=columns)


def _take_columns(layer: Layer, groups: _Order, width: int, columns: Sequence[int]) -> Layer:
    """Takes those columns from each group of `width` outputs, with the groups in that order."""
    if len(groups) == 0 or _outputs(layer) != len(groups) * width:
        return {}
    chosen = (np.asarray(groups)[:, None] * width + columns).ravel()
    return {name: layer[name][..., chosen] for name in ("kernel", "bias")}


def _outputs(layer: Layer) -> int:
    return len(layer.get("bias", ()))
