"""Compares an export, in its real runtime, with the checkpoint."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from pycocotools import mask as coco_mask

from hvd_detect import console
from hvd_detect.config.loading import make_config
from hvd_detect.data.loading.canvas import fitted_size, serving_canvases
from hvd_detect.errors import RunError
from hvd_detect.evaluation.predictions import Prediction
from hvd_detect.evaluation.predictor import ModelPredictor, Predictor
from hvd_detect.models.model import Model
from hvd_detect.quiet_tensorflow import held_stderr
from hvd_detect.serving.exported import Exported
from hvd_detect.serving.metadata import Static
from hvd_detect.serving.samples import Samples
from hvd_detect.serving.signature import SignaturePredictor, checkpoint_runner
from hvd_detect.stored.checkpoints import State

_IMAGES_CHECKED, _DETECTIONS_COMPARED = 4, 5
# Of a score, of a box in px, and of a mask as a fraction of the two's union. In 8 bits, one
# rounding that tips the other way moves all that follow.
_LARGEST_DIFFERENCES = {False: (0.01, 2.0, 0.2), True: (0.25, np.inf, np.inf)}


def check(draft: Exported, model: Model, state: State, samples: Samples, rounded: bool) -> None:
    state = replace(state, config=make_config({"data.tile": None}, state.config))
    # LiteRT's one canvas would shrink an image of another shape further than the checkpoint does.
    canvas = serving_canvases(state.config.data, state.canvas)[0]
    size = fitted_size(canvas, state.config.data) if draft.format == "litert" else None
    images = list(samples.pixels(_IMAGES_CHECKED, size))
    expected = _predict(SignaturePredictor(checkpoint_runner(model, state), state), images)
    where = f"on {samples.describe(_IMAGES_CHECKED)}"
    _compare(expected, _predict(draft.open(state), images), where, rounded)


def check_static(
    draft: Exported, model: Model, state: State, samples: Samples, static: Static
) -> None:
    """In each runtime that is installed. The checkpoint gets the same canvases, one at a time."""
    state = replace(state, config=make_config({"data.tile": None}, state.config))
    module, (height, width) = draft.static_module, static.size
    with held_stderr():
        runners = {name: open(draft.path) for name, open in module.runtimes().items()}
    predictors = {x: module.StaticPredictor(runner, state, static) for x, runner in runners.items()}
    prepare = next(iter(predictors.values())).prepare
    images = [x.canvas for pixels in samples.pixels(_IMAGES_CHECKED) for x in prepare(pixels).tiles]
    as_given = {"data.size": width, "data.short_side": height, "data.stretch": True}
    config = make_config(as_given | {"data.resize.square": False}, state.config)
    expected = _predict(ModelPredictor(model, config, None), images)
    for name, predictor in predictors.items():
        found = _predict(predictor, images)
        if not static.nms:
            expected = [each._replace(masks=[], keypoints=None) for each in expected]
        where = f"in {name}, on {samples.describe(_IMAGES_CHECKED)}"
        _compare(expected, found, where, model.config.quantisation.enabled)


def _predict(predictor: Predictor, images: Sequence[np.ndarray]) -> list[Prediction]:
    return predictor.predict(list(map(predictor.prepare, images)))


def _compare(
    expected: list[Prediction], found: list[Prediction], where: str, rounded: bool
) -> None:
    pairs = [x for x in zip(expected, found, strict=True) if len(x[0].scores) or len(x[1].scores)]
    if not pairs:
        console.warn(
            f"nothing is found {where}, so the export is not compared. Name a folder of images "
            "that hold objects with --images."
        )
        return
    differences = np.array([difference(*pair) for pair in pairs])
    agrees = np.array([all(each <= _LARGEST_DIFFERENCES[rounded]) for each in differences])
    # Rounding may decide between two boxes that score alike. A fault shows on more than one image.
    if (~agrees).sum() == 1 and len(pairs) > 2:
        differences, agrees, where = differences[agrees], agrees[agrees], f"{where} but one"
    scores, boxes, masks = differences.max(axis=0)
    text = f"{where}, the best scores differ from the checkpoint's by up to {scores:.1g}"
    if boxes:
        text += f", and their boxes by {boxes:.1g} px"
    if any(each.masks for each in expected):
        text += f"; {masks:.0%} of their masks differ"
    if not agrees.all():
        fix = "Fine-tune with model.quantisation.enabled=true, or export without --int8."
        raise RunError(f"{text}, so nothing is written. {fix if rounded else ''}".strip())
    console.say(text)


def difference(expected: Prediction, found: Prediction) -> Sequence[float]:
    """How far the best scores differ, and the typical best box and mask from their match."""
    count = _DETECTIONS_COMPARED
    first, second = (np.pad(each.scores, (0, count))[:count] for each in (expected, found))
    scores = abs(first - second).max()
    if not len(expected.scores) or not len(found.scores):
        return scores, 0.0, 0.0
    distances = abs(expected.boxes[:count, None] - found.boxes).max(axis=2)
    same_class = expected.labels[:count, None] == found.labels
    # A class's best score shows a mix-up of classes, which the scores in order do not.
    of_class = (same_class[0] * found.scores).max()
    nearest = np.where(same_class, distances, np.inf).argmin(axis=1)
    masks = [
        1 - coco_mask.iou([mask], [found.masks[slot]], [False]).item()
        for mask, slot in zip(expected.masks, nearest, strict=False)
        if mask != found.masks[slot]
    ]
    shift = np.median(distances[range(len(nearest)), nearest])
    if expected.keypoints is not None and found.keypoints is not None:
        shift = max(shift, np.median(abs(expected.keypoints[:count] - found.keypoints[nearest])))
    return (
        max(scores, abs(expected.scores[0] - of_class)),
        shift,
        np.median(np.pad(masks, (0, len(nearest) - len(masks)))),
    )
