"""Brings the last layers of the Object Detection API's models into our order of outputs.

Theirs have y first, the background before the classes, and a column for every id of a label map.
"""

from collections.abc import Sequence

import numpy as np

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.geometry.anchors import anchors_per_cell
from hvd_detect.weights.tensorflow.checkpoint import Layer

_X_FIRST = [1, 0, 3, 2]


def ssd_outputs(
    boxes: Layer, classes: Layer, config: ModelConfig, ids: Sequence[int], level: int | None = None
) -> dict[str, Layer]:
    """Of one `level`, or of all. A separable one's depthwise kernel may come along."""
    ssd, place = config.ssd, "" if level is None else f"/level{level}"
    anchors = (
        _anchor_order(config) if ssd.has_pyramid else np.arange(len(boxes.get("bias", ())) // 4)
    )
    # The zoo's EfficientDets have no column for the background.
    plain = by_class(classes, anchors, ids) if ssd.form == "efficientdet" else {}
    return {
        f"head/before_boxes{place}": boxes,
        f"head/before_classes{place}": classes,
        f"head/boxes{place}": _columns(boxes, anchors, 4, _X_FIRST),
        f"head/classes{place}": plain or _with_background(classes, anchors, ids, ssd.has_softmax),
    }


def rpn_outputs(boxes: Layer, scores: Layer, config: ModelConfig) -> dict[str, Layer]:
    anchors = _anchor_order(config)
    objects, background = (_columns(scores, anchors, 2, [column]) for column in (1, 0))
    return {
        "rpn/boxes": _columns(boxes, anchors, 4, _X_FIRST),
        # A softmax of two is the sigmoid of their difference.
        "rpn/objectness": {name: objects[name] - background[name] for name in objects},
    }


def box_head_outputs(
    boxes: Layer, classes: Layer, config: ModelConfig, ids: Sequence[int], groups: int = 1
) -> dict[str, Layer]:
    """R-FCN has a group of outputs for each part of a region."""
    columns = [4 * (id - 1) + column for id in ids for column in _X_FIRST]
    shape = (4 * max(ids), columns) if config.box_head.per_class else (4, _X_FIRST)
    return {
        "box_head/boxes": _columns(boxes, np.arange(groups), *shape),
        "box_head/classes": _with_background(classes, np.arange(groups), ids, is_kept=True),
    }


def by_class(layer: Layer, anchors: np.ndarray, ids: Sequence[int]) -> Layer:
    """For a layer that has no background."""
    return _columns(layer, anchors, max(ids), [id - 1 for id in ids]) if min(ids) > 0 else {}


def x_first(layer: Layer) -> Layer:
    """For a layer that gives pairs."""
    return _columns(layer, np.arange(len(layer.get("bias", ())) // 2), 2, [1, 0])


def _anchor_order(config: ModelConfig) -> np.ndarray:
    """Theirs run through the scales first, and ours through the ratios."""
    count = anchors_per_cell(config.anchors)
    return np.arange(count).reshape(len(config.anchors.ratios), -1).T.ravel()


def _with_background(layer: Layer, anchors: np.ndarray, ids: Sequence[int], is_kept: bool) -> Layer:
    return _columns(layer, anchors, max(ids) + 1, [*ids, *([0] if is_kept else [])])


def _columns(layer: Layer, anchors: np.ndarray, width: int, columns: Sequence[int]) -> Layer:
    """The columns of each anchor. Empty unless the layer has `width` outputs for each."""
    if len(layer.get("bias", ())) != len(anchors) * width or not len(anchors):
        return {}
    chosen = (anchors[:, None] * width + columns).ravel()
    return {name: layer[name][..., chosen] for name in ("kernel", "bias")}
