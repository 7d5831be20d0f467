"""Exports a checkpoint, and checks the result against it. Nothing appears unless that holds."""

import json
from contextlib import nullcontext
from pathlib import Path

import tensorflow as tf

from hvd_detect.config.loading import make_config
from hvd_detect.data.files.text_files import start_of
from hvd_detect.data.formats.label_map import label_map_text
from hvd_detect.data.loading.canvas import Size, serving_canvases
from hvd_detect.errors import InputError, RunError
from hvd_detect.evaluation.thresholds import USUAL_THRESHOLD
from hvd_detect.models.registry import spec_of
from hvd_detect.models.spec import ModelSpec
from hvd_detect.nn.context import ForwardContext
from hvd_detect.runs.checkpoints import State, describe
from hvd_detect.runs.stored_model import StoredModel
from hvd_detect.serving import self_check
from hvd_detect.serving.calibration import calibrated
from hvd_detect.serving.exported import SUFFIXES, Exported
from hvd_detect.serving.metadata import Static, describe_export, without_private
from hvd_detect.serving.samples import Samples
from hvd_detect.system import console
from hvd_detect.system.limits import MOST_PIXELS
from hvd_detect.system.output_files import refuse_to_replace, scratch_folder
from hvd_detect.system.quiet_tensorflow import held_stderr

_IMAGES_CALIBRATED = 200
_LEAST_SIDE = 32


def static_shape(
    state: State, batch: int | str | None, size: Size | None, nms: bool
) -> Static | None:
    """Any of the three asks for a static graph."""
    if batch is None and size is None and nms:
        return None
    if not (batch in (None, "any") or (isinstance(batch, int) and batch >= 1)):
        raise InputError(f"--batch takes a number from 1, or any, not {batch}.")
    if size and (min(size) < _LEAST_SIDE or size[0] * size[1] > MOST_PIXELS):
        raise InputError(
            f"--size takes sides from {_LEAST_SIDE}, and at most {MOST_PIXELS // 10**6} megapixels."
        )
    size = size or serving_canvases(state.config.data, state.canvas)[0]
    return Static(size, None if isinstance(batch, str) else batch or 1, nms)


def export(
    trained: StoredModel,
    target: Exported,
    data: str | None,
    int8: bool = False,
    encoded: bool = False,
    static: Static | None = None,
) -> None:
    # The graph must not depend on this machine's devices.
    with tf.device("CPU") if tf.config.get_visible_devices("GPU") else nullcontext():
        _export(trained, target, data, int8, encoded, static)


def _export(
    trained: StoredModel,
    target: Exported,
    data: str | None,
    int8: bool,
    encoded: bool,
    static: Static | None,
) -> None:
    state, stored = trained.state, trained.threshold
    _refuse_what_cannot_work(spec_of(state.config.model), target, int8, encoded, static)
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
    if static and not static.nms and state.targets in ("masks", "keypoints"):
        console.warn(f"{state.targets} are made for the chosen detections, so this file has none.")
    size = module.input_size(state) if target.format == "litert" else static and static.size
    threshold = USUAL_THRESHOLD if stored is None else stored
    try:
        target.path.absolute().parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(target.path.parent) as scratch:
            draft = target._replace(path=Path(scratch, target.path.name))
            with held_stderr(), ForwardContext(portable=True).active():
                if static:
                    draft.static_module.write(model, state, draft.path, static)
                else:
                    module.write(model, state, draft.path, *([True] if encoded else []))
            module.add_metadata(draft.path, describe_export(state, threshold, size, static))
            _write_labels(draft, state)
            if static:
                self_check.check_static(draft, model, state, samples, static)
            else:
                self_check.check(draft, original, state, samples, int8 or is_quantised)
            # The model comes last, so that it is never without its labels.
            for file in sorted(scratch.iterdir(), reverse=True):
                file.rename(target.path.parent / file.name)
    except OSError as error:
        raise RunError(
            f"cannot write {target.path}: {error.strerror or error}. Make room or allow writing."
        ) from error
    console.say(f"\nmodel      {target.path}\nlabels     {target.labels}")
    if size:
        batch = f", in batches of {static.batch or 'any size'}" if static else ""
        console.say(f"input      uint8 RGB, {size[1]} wide and {size[0]} high{batch}")
    if state.targets != "classes":
        console.say(
            f"threshold  {threshold:g}{', since none was measured' if stored is None else ''}"
        )


def _refuse_what_cannot_work(
    spec: ModelSpec, target: Exported, int8: bool, encoded: bool, static: Static | None
) -> None:
    path, suffix = target.path, SUFFIXES.get(target.format)
    taken = path.exists() and not (path.is_dir() and not suffix and not any(path.iterdir()))
    refusals = {
        f"{spec.title} cannot be exported as {target.format}. Use --format "
        f"{' or '.join(spec.exports)}.": target.format not in spec.exports,
        "--int8 goes with --format litert.": int8 and target.format != "litert",
        "--encoded-input goes with --format saved_model.": encoded
        and target.format != "saved_model",
        "--batch, --size and --no-nms go with --format onnx.": static and target.format != "onnx",
        "a classifier has no NMS. Leave out --no-nms.": spec.targets == "classes"
        and (static and not static.nms),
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
    draft.description.write_text(json.dumps(describe(without_private(state)), indent=1))
