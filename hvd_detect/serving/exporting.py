"""Exports a checkpoint, and checks the result against it. Nothing appears unless that holds."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pycocotools import mask as coco_mask

from hvd_detect import console
from hvd_detect.config.loading import make_config
from hvd_detect.data.formats.label_map import label_map_text
from hvd_detect.data.loading.canvas import fitted_size, serving_canvases
from hvd_detect.data.text_files import start_of
from hvd_detect.errors import InputError, RunError
from hvd_detect.evaluation.predictions import Prediction
from hvd_detect.models.model import Model
from hvd_detect.models.registry import spec_of
from hvd_detect.models.spec import ModelSpec
from hvd_detect.nn.context import ForwardContext
from hvd_detect.own_files import refuse_to_replace, scratch_folder
from hvd_detect.quiet_tensorflow import held_stderr
from hvd_detect.serving.calibration import calibrated
from hvd_detect.serving.exported import SUFFIXES, Exported
from hvd_detect.serving.samples import Samples
from hvd_detect.serving.signature import predict_with, serving_function
from hvd_detect.stored.checkpoints import State, describe
from hvd_detect.stored.trained import Trained

_IMAGES_CHECKED, _IMAGES_CALIBRATED = 4, 200
_DETECTIONS_COMPARED = 5
# Of a score. In 8 bits, one rounding that tips the other way moves all that follow.
_LARGEST_DIFFERENCE = {False: 0.01, True: 0.25}
# In floating point: px, and a fraction of the two masks' union.
_LARGEST_SHIFT, _LARGEST_MASK_DIFFERENCE = 2.0, 0.2


def export(
    trained: Trained, target: Exported, data: str | None, int8: bool = False, encoded: bool = False
) -> None:
    state = trained.state
    _refuse_what_cannot_work(spec_of(state.config.model), target, int8, encoded)
    refuse_to_replace(
        [target.labels, target.description], "--output", lambda _: _was_exported(target)
    )
    if int8:
        # A model that cannot be quantised says so before any image is read.
        rounded = make_config({"model.quantisation.enabled": True}, state.config)
        spec_of(rounded.model).validate(rounded)
    module, is_quantised = target.module, state.config.model.quantisation.enabled
    calibrating = int8 and not is_quantised
    samples = Samples(state, data, needed=calibrating)
    original = model = trained.load_model()
    console.say(f"exporting {trained.name}")
    if calibrating:
        model = calibrated(original, state, samples.pixels(_IMAGES_CALIBRATED))
        console.say(f"8-bit ranges measured on {samples.describe(_IMAGES_CALIBRATED)}")
    elif is_quantised:
        console.say("8-bit ranges are those that the run learnt")
    try:
        target.path.absolute().parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(target.path.parent) as scratch:
            draft = target._replace(path=Path(scratch, target.path.name))
            with held_stderr(), ForwardContext(portable=True).active():
                module.write(model, state, draft.path, *([True] if encoded else []))
            _write_labels(draft, state)
            _check(draft, original, state, samples, int8 or is_quantised)
            # The model comes last, so that it is never without its labels.
            for file in sorted(scratch.iterdir(), reverse=True):
                file.rename(target.path.parent / file.name)
    except OSError as error:
        raise RunError(
            f"cannot write {target.path}: {error.strerror or error}. Make room or allow writing."
        ) from error
    console.say(f"\nmodel   {target.path}\nlabels  {target.labels}")
    if target.format == "litert":
        height, width = module.input_size(state)
        console.say(f"input   uint8 RGB, {width} wide and {height} high")


def _refuse_what_cannot_work(spec: ModelSpec, target: Exported, int8: bool, encoded: bool) -> None:
    path, suffix = target.path, SUFFIXES.get(target.format)
    taken = path.exists() and not (path.is_dir() and not suffix and not any(path.iterdir()))
    refusals = {
        f"{spec.title} cannot be exported as {target.format}. Use --format "
        f"{' or '.join(spec.exports)}.": target.format not in spec.exports,
        "--int8 goes with --format litert.": int8 and target.format != "litert",
        "--encoded-input goes with --format saved_model.": encoded
        and target.format != "saved_model",
        f"--output {path} must end in {suffix}.": suffix and path.suffix.lower() != suffix,
        f"--output {path} exists, and is left untouched. Remove it, or name another.": taken,
    }
    for message, applies in refusals.items():
        if applies:
            raise InputError(message)


def _was_exported(target: Exported) -> bool:
    """Whether the files beside it are those of an export that has been removed."""
    return '"format_version"' in start_of(target.description)[:100]


def _write_labels(draft: Exported, state: State) -> None:
    text = label_map_text(dict(zip(state.class_ids, state.classes, strict=True)))
    if draft.format == "litert":
        text = "".join(" ".join(name.splitlines()) + "\n" for name in state.classes)
    draft.labels.write_text(text, encoding="utf-8", errors="replace")
    draft.description.parent.mkdir(exist_ok=True)
    draft.description.write_text(json.dumps(describe(state), indent=1))


def _check(draft: Exported, model: Model, state: State, samples: Samples, rounded: bool) -> None:
    with held_stderr():
        runners = serving_function(model, state), draft.open_runner(state)
    # LiteRT's one canvas would shrink an image of another shape further than the checkpoint does.
    canvas = serving_canvases(state.config.data, state.canvas)[0]
    size = fitted_size(canvas, state.config.data) if draft.format == "litert" else None
    pairs = [
        (
            predict_with(lambda x: runners[0](x[None]), pixels, state),
            predict_with(runners[1], pixels, state),
        )
        for pixels in samples.pixels(_IMAGES_CHECKED, size)
    ]
    if not any(len(each.scores) for pair in pairs for each in pair):
        console.warn(
            f"nothing is found in {samples.describe(_IMAGES_CHECKED)}, so the export is not "
            "compared. Name a folder of images that hold objects with --images."
        )
        return
    scores, boxes, masks = np.max([_difference(*pair) for pair in pairs], axis=0)
    text = f"on {samples.describe(_IMAGES_CHECKED)}, the best scores differ from the checkpoint's"
    text += f" by up to {scores:.1g}"
    if state.targets != "classes":
        text += f", and their boxes by {boxes:.1g} px"
    if state.targets == "masks":
        text += f"; {masks:.0%} of their masks differ"
    is_in_place = boxes <= _LARGEST_SHIFT and masks <= _LARGEST_MASK_DIFFERENCE
    if not (scores <= _LARGEST_DIFFERENCE[rounded] and (rounded or is_in_place)):
        fix = "Fine-tune with model.quantisation.enabled=true, or export without --int8."
        raise RunError(f"{text}, so nothing is written. {fix if rounded else ''}".strip())
    console.say(text)


def _difference(expected: Prediction, found: Prediction) -> Sequence[float]:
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
    return (
        max(scores, abs(expected.scores[0] - of_class)),
        np.median(distances[range(len(nearest)), nearest]),
        np.median(np.pad(masks, (0, len(nearest) - len(masks)))),
    )
