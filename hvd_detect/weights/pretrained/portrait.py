"""Shows a converted COCO detector a portrait, so that a wrong mapping cannot go unnoticed."""

import hashlib
from contextlib import suppress
from dataclasses import replace

import numpy as np
import tensorflow as tf
from PIL import Image

from hvd_detect.data.loading.canvas import fitted_size, serving_canvases
from hvd_detect.data.transforms.augment import resize
from hvd_detect.errors import InputError, RunError
from hvd_detect.geometry.boxes import iou
from hvd_detect.models.detections import Detections
from hvd_detect.system import console
from hvd_detect.system.cache import cache_folder, code_fingerprint
from hvd_detect.weights.pretrained.catalogue import CATALOGUE, PREFIX, PortraitAnswer
from hvd_detect.weights.pretrained.coco import COCO
from hvd_detect.weights.pretrained.source import PretrainedSource
from hvd_detect.weights.weights import Arrays

OUR_FAULT = (
    "Our importer is at fault, not your data or settings. Please report this, and start from "
    "another pretrained:NAME."
)

_PORTRAIT = "grace_hopper.jpg"
_PERSON_BOX = (6.0, 27.0, 512.0, 598.0)
# These are lenient, because the weakest of the detectors have an AP of 20.
_LEAST_SCORE = 0.25
_LEAST_IOU = 0.6
_BEST_DETECTIONS = 5
# How far a detector may be from the answer that it gives in its own library.
_SCORE_TOLERANCE = 0.01
_BOX_TOLERANCE = 3.0  # px


class ImporterError(RunError):
    """A published detector does not work once we have converted it."""


def check_once(source: PretrainedSource, arrays: Arrays, original: str | None) -> None:
    """Raises if `source` is the catalogue's detector `original`, and does not find the person.

    Any other model with COCO's classes may have learnt something else, so it gets only a warning.
    """
    if not original and source.classes != COCO:
        return
    key = _cache_key(source, arrays, original)
    verdict = _recall(key)
    if verdict is None:
        known_answer = CATALOGUE[original].portrait if original else None
        try:
            fault = _find_fault(source, arrays, known_answer)
        except InputError as error:
            if not original:
                # Its tensors do not fit its model. The loader says so, with advice of its own.
                return
            fault = str(error).rstrip(".")
        if fault and original:
            raise ImporterError(_blame(source.name, original, fault))
        verdict = "failed" if fault else "passed"
        _remember(key, verdict, source.name)
    if verdict == "failed":
        console.warn(
            f"{source.name} has COCO's classes, but finds no person in matplotlib's {_PORTRAIT}. "
            "If you trained it for something else, that is as it should be. If it is a copy of a "
            "published detector, our importer is at fault: do not use it, and please report this."
        )


def _blame(name: str, original: str, fault: str) -> str:
    """Returns the error's text. For a path, it says why that was taken for the original."""
    text = f"{name} fails on matplotlib's portrait {_PORTRAIT}: {fault}.\n{OUR_FAULT}"
    if name.startswith(PREFIX):
        return text
    text += f"\nThis was taken for a copy of {PREFIX}{original}"
    if CATALOGUE[original].config_checksum:
        advice = "save it with transformers, which writes a config.json of its own"
        return f"{text} by its config.json. If you have trained it further, {advice}."
    if CATALOGUE[original].checksum:
        return f"{text} by its checksum."
    return f"{text} by its name. If you have changed it or trained it further, rename it."


def _find_fault(
    source: PretrainedSource, arrays: Arrays, known: PortraitAnswer | None
) -> str | None:
    """Returns what is wrong with the detector's answer, if anything."""
    names = np.array(list(source.classes.values()))
    found = _detect(source, arrays, at_own_size=known is not None)
    scores = found.scores[:_BEST_DETECTIONS]
    boxes = found.boxes[:_BEST_DETECTIONS]
    labels = found.labels[:_BEST_DETECTIONS]
    overlap = iou(tf.constant(boxes), tf.constant([_PERSON_BOX])).numpy().ravel()
    is_person = (names[labels] == COCO[1]) & (scores >= _LEAST_SCORE) & (overlap >= _LEAST_IOU)
    if not is_person.any():
        best = "nothing"
        if scores[0] > 0:
            best = f"{names[labels[0]]} at {_listed(boxes[0], 0)}, with a score of {scores[0]:.3f}"
        return f"it does not find the person. Its best is {best}"
    if known is None:
        return None
    scores = scores[: len(known.scores)]
    has_scores = np.allclose(scores, known.scores, rtol=0, atol=_SCORE_TOLERANCE)
    has_box = np.allclose(boxes[0], known.box, rtol=0, atol=_BOX_TOLERANCE)
    if has_scores and has_box:
        return None
    return (
        f"its best scores are {_listed(scores, 3)} and its best box is {_listed(boxes[0], 0)}, "
        f"where the original has {_listed(known.scores, 3)} and {_listed(known.box, 0)}"
    )


def _detect(source: PretrainedSource, arrays: Arrays, at_own_size: bool) -> Detections:
    """Returns the detections as arrays, in the portrait's pixels."""
    from matplotlib.cbook import get_sample_data  # importing matplotlib takes a second

    with Image.open(get_sample_data(_PORTRAIT, asfileobj=False)) as picture:
        pixels = np.asarray(picture.convert("RGB"))
    height, width, _ = pixels.shape
    stored = replace(source.as_trained(), read_weights=lambda: arrays)
    data = stored.state.config.data
    if at_own_size or not (data.stretch or data.resize.square):
        # A model that takes any size is quickest on the portrait as it is.
        data = replace(data, size=max(height, width), short_side=min(height, width), stretch=False)

    fitted = fitted_size((height, width), data)
    fitted_height, fitted_width = fitted
    canvases = serving_canvases(data, None)
    canvas_height, canvas_width = next(x for x in canvases if np.less_equal(fitted, x).all())
    margins = [(0, canvas_height - fitted_height), (0, canvas_width - fitted_width), (0, 0)]
    image = resize(tf.constant(pixels), fitted, data)
    image = tf.pad(image, margins, constant_values=data.resize.padding)

    found = stored.load_model().predict(image[None], tf.constant([fitted])).row(0)
    to_portrait = np.array([width / fitted_width, height / fitted_height] * 2, np.float32)
    return found._replace(boxes=found.boxes * to_portrait)


def _listed(values: np.ndarray | tuple[float, ...], digits: int) -> str:
    return f"[{', '.join(f'{value:.{digits}f}' for value in values)}]"


def _cache_key(source: PretrainedSource, arrays: Arrays, original: str | None) -> str:
    """Returns a digest of all that the verdict depends on: our code, and the converted model."""
    described = code_fingerprint(), original, sorted(source.settings.items()), source.classes
    digest = hashlib.sha256(repr(described).encode())
    for name in sorted(arrays):
        digest.update(name.encode())
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


def _recall(key: str) -> str | None:
    with suppress(OSError):
        for verdict in ("passed", "failed"):
            if (cache_folder("portrait") / f"{key}.{verdict}").exists():
                return verdict
    return None


def _remember(key: str, verdict: str, name: str) -> None:
    try:
        (cache_folder("portrait") / f"{key}.{verdict}").touch()
    except OSError as error:
        console.warn(
            f"cannot write {error.filename}: {error.strerror}. So {name} is checked again each "
            "time. To spare that, set XDG_CACHE_HOME to a folder that you can write."
        )
