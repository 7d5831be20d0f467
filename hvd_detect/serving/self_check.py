"""Compares an export, in its real runtime, with the checkpoint."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from hvd_detect.config.keys import updated
from hvd_detect.config.loading import make_config
from hvd_detect.config.model_schema import DetectionConfig
from hvd_detect.data.loading.canvas import fitted_size, serving_canvases
from hvd_detect.errors import RunError
from hvd_detect.evaluation.metrics.matching import overlaps
from hvd_detect.evaluation.predictions import Prediction
from hvd_detect.inference.predictor import ModelPredictor, Predictor
from hvd_detect.models.model import Model, build_model
from hvd_detect.nn.context import ForwardContext
from hvd_detect.runs.checkpoints import State
from hvd_detect.serving.calibration import calibrated
from hvd_detect.serving.exported import Exported
from hvd_detect.serving.metadata import Static
from hvd_detect.serving.samples import Samples
from hvd_detect.serving.signature import SignaturePredictor, checkpoint_runner
from hvd_detect.system import console
from hvd_detect.system.output_files import scratch_folder
from hvd_detect.system.quiet_tensorflow import held_stderr

_IMAGES_CHECKED = 4
_DETECTIONS_COMPARED = 5
_USUAL_DETECTIONS = DetectionConfig()


class _Tolerance(NamedTuple):
    score: float
    box: float  # px
    mask: float  # as a fraction of the two masks' union
    lost_score: float  # of any one detection, even on an image where rounding decided a tie


_IN_FLOAT = _Tolerance(score=0.01, box=2.0, mask=0.2, lost_score=0.25)
# One rounding that tips the other way moves all that follow.
_IN_8_BITS = _Tolerance(score=0.25, box=np.inf, mask=np.inf, lost_score=0.5)
# In floating point, low scores must agree within this share of the best, down to this noise.
_SCORE_SHARE = 0.1
_SCORE_NOISE = 1e-4


class _NothingComparedError(RunError):
    """On no image do both the checkpoint and the export find something."""


def check(draft: Exported, model: Model, state: State, samples: Samples, rounded: bool) -> None:
    """Raises unless the export answers as `model` does. `rounded` says that it has 8 bits."""
    state = replace(state, config=make_config({"data.tile": None}, state.config))
    # LiteRT's one canvas would shrink an image of another shape further than the checkpoint does.
    canvas = serving_canvases(state.config.data, state.canvas)[0]
    size = fitted_size(canvas, state.config.data) if draft.format == "litert" else None
    images = list(samples.pixels(_IMAGES_CHECKED, size))
    where = f"on {samples.describe(_IMAGES_CHECKED)}"

    def compare(exported: Predictor, model: Model, where: str) -> None:
        expected = _predict(SignaturePredictor(checkpoint_runner(model, state), state), images)
        _compare(expected, _predict(exported, images), where, rounded, model.config.detections)

    try:
        compare(draft.open(state), model, where)
    except _NothingComparedError:
        if not (images and model.config.detections.min_score):
            raise
        model = _without_threshold(model)
        needs_ranges = rounded and not model.config.quantisation.enabled
        written = calibrated(model, state, images) if needs_ranges else model
        with _second_export(draft) as path:
            with held_stderr(), ForwardContext(portable=True).active():
                draft.module.write(written, state, path)
            with held_stderr():
                runner = draft.module.open_runner(path, state)
            compare(SignaturePredictor(runner, state), model, f"{where}, with no threshold")


def check_static(
    draft: Exported, model: Model, state: State, samples: Samples, static: Static
) -> None:
    """Does the same for a static graph, in each runtime that is installed."""
    where = f"on {samples.describe(_IMAGES_CHECKED)}"
    images = list(samples.pixels(_IMAGES_CHECKED))
    try:
        _compare_static(draft, model, state, images, static, where)
    except _NothingComparedError:
        if not (images and model.config.detections.min_score):
            raise
        model = _without_threshold(model)
        with _second_export(draft) as path:
            with held_stderr(), ForwardContext(portable=True).active():
                draft.static_module.write(model, state, path, static)
            second = draft._replace(path=path)
            _compare_static(second, model, state, images, static, f"{where}, with no threshold")


def _without_threshold(model: Model) -> Model:
    """A model on the same variables that keeps its best detections, however low they score."""
    config = updated(model.config, {"detections.min_score": 0.0})
    return build_model(config, model.classes, variables=model.variables)


@contextmanager
def _second_export(draft: Exported) -> Iterator[Path]:
    """A path for an export that is only compared. A threshold is part of the exported graph."""
    with scratch_folder(draft.path.parent) as scratch:
        yield scratch / draft.path.name


def _compare_static(
    draft: Exported,
    model: Model,
    state: State,
    images: Sequence[np.ndarray],
    static: Static,
    where: str,
) -> None:
    """The checkpoint gets the canvases that the graph gets, one at a time."""
    detections = model.config.detections
    settings = {"data.tile": None, "model.detections.min_score": detections.min_score}
    state = replace(state, config=make_config(settings, state.config))
    module = draft.static_module
    with held_stderr():
        runners = {name: open(draft.path) for name, open in module.runtimes().items()}
    predictors = {x: module.StaticPredictor(runner, state, static) for x, runner in runners.items()}
    prepare = next(iter(predictors.values())).prepare
    canvases = [tile.canvas for pixels in images for tile in prepare(pixels).tiles]
    height, width = static.size
    as_given = {"data.size": width, "data.short_side": height, "data.stretch": True}
    config = make_config(as_given | {"data.resize.square": False}, state.config)
    expected = _predict(ModelPredictor(model, config, None), canvases)
    if not static.nms:
        expected = [each._replace(masks=[], keypoints=None) for each in expected]
    rounded = model.config.quantisation.enabled
    for name, predictor in predictors.items():
        found = _predict(predictor, canvases)
        _compare(expected, found, f"in {name}, {where}", rounded, detections)


def _predict(predictor: Predictor, images: Sequence[np.ndarray]) -> list[Prediction]:
    return predictor.predict(list(map(predictor.prepare, images)))


def _compare(
    expected: list[Prediction],
    found: list[Prediction],
    where: str,
    rounded: bool,
    config: DetectionConfig = _USUAL_DETECTIONS,
) -> None:
    """Says how far the two lists differ, and raises if that is too far or if it cannot tell."""
    tolerance = _IN_8_BITS if rounded else _IN_FLOAT
    fix = "That is a fault of our exporter: please report it, and try another --format."
    if rounded:
        fix = "Fine-tune with model.quantisation.enabled=true, or export without --int8."
    pairs = [x for x in zip(expected, found, strict=True) if len(x[0].scores) or len(x[1].scores)]
    for ours, theirs in pairs:
        if (score := _lost_score(ours, theirs, config, tolerance)) is not None:
            raise RunError(
                f"{where}, the export lacks a detection that the checkpoint scores {score:.2g}, "
                f"so nothing is written. {fix}"
            )
        if (score := _lost_score(theirs, ours, config, tolerance)) is not None:
            raise RunError(
                f"{where}, the export scores a detection {score:.2g} that the checkpoint lacks, "
                f"so nothing is written. {fix}"
            )
    in_both = np.array([len(ours.scores) > 0 and len(theirs.scores) > 0 for ours, theirs in pairs])
    differences = np.array([difference(*pair, config.min_score) for pair in pairs])
    limits = np.array([_limits(ours, rounded) for ours, _ in pairs])
    agrees = np.array([all(each <= limit) for each, limit in zip(differences, limits, strict=True)])
    if agrees.all() and not in_both.any():
        raise _NothingComparedError(
            f"{where}, the checkpoint and the export do not both find something, so they cannot "
            "be compared, and nothing is written. Name a folder of images that hold objects with "
            "--images. If predict finds nothing there at --threshold 0, the weights are broken."
        )
    # Rounding may decide between two boxes that score alike. A fault shows on more than one image.
    is_tie = (~agrees).sum() == 1 and in_both[~agrees].all() and in_both[agrees].sum() >= 2
    if is_tie:
        differences = differences[agrees]
        where = f"{where} but one"
    scores, boxes, masks = differences.max(axis=0)
    text = f"{where}, the best scores differ from the checkpoint's by up to {scores:.1g}"
    if boxes:
        text += f", and their boxes by {boxes:.1g} px"
    if any(each.masks for each in expected):
        text += f"; {masks:.0%} of their masks differ"
    if not (agrees.all() or is_tie):
        raise RunError(f"{text}, so nothing is written. {fix}")
    console.say(text)


def _limits(expected: Prediction, rounded: bool) -> tuple[float, float, float]:
    """The largest `difference` that counts as agreement on this image."""
    if rounded:
        return _IN_8_BITS.score, _IN_8_BITS.box, _IN_8_BITS.mask
    score = _IN_FLOAT.score
    if len(expected.scores):
        score = np.clip(_SCORE_SHARE * expected.scores.max(), _SCORE_NOISE, score)
    return score, _IN_FLOAT.box, _IN_FLOAT.mask


def _lost_score(
    first: Prediction, second: Prediction, config: DetectionConfig, tolerance: _Tolerance
) -> float | None:
    """The highest score among the detections of `first` that `second` lacks, if it lacks any."""
    if not len(first.scores):
        return None
    # What `second` does not list may score as much as its threshold, or as its last place.
    is_full = len(second.scores) >= config.limit
    kept = np.full(len(first.scores), second.scores.min() if is_full else config.min_score)
    if len(second.scores):
        # NMS may have kept a neighbour in the detection's place.
        stands_in = overlaps(first.boxes, second.boxes) > config.nms_iou / 2
        if not config.across_classes:
            stands_in &= first.labels[:, None] == second.labels
        kept = np.maximum(kept, (stands_in * second.scores).max(axis=1))
    lost = first.scores[first.scores - kept > tolerance.lost_score]
    return float(lost.max()) if len(lost) else None


def difference(expected: Prediction, found: Prediction, threshold: float = 0.0) -> Sequence[float]:
    """How far the best scores differ, and the typical best box and mask from their match.

    A detection that one list lacks counts as scoring just under the `threshold`.
    """
    count = _DETECTIONS_COMPARED
    first, second = (
        np.pad(each.scores, (0, count), constant_values=threshold)[:count]
        for each in (expected, found)
    )
    scores = abs(first - second).max()
    if not len(expected.scores) or not len(found.scores):
        return scores, 0.0, 0.0
    # The scores have answered for those that the export does not list.
    count = min(count, len(found.scores))
    distances = abs(expected.boxes[:count, None] - found.boxes).max(axis=2)
    same_class = expected.labels[:count, None] == found.labels
    # A class's best score shows a mix-up of classes, which the scores in order do not.
    of_class = (same_class[0] * found.scores).max(initial=threshold)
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
