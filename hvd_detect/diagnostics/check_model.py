"""The contract behind `api.check_model`: what a model must do to learn the same on any ranks.

One process can tell, since a rank is only a slice of the global batch: the checks compare a batch
of generated images with its slices.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hvd_detect.config.keys import FIELDS, updated
from hvd_detect.config.schema import Config
from hvd_detect.data.batch import Batch
from hvd_detect.data.dataset import Dataset
from hvd_detect.data.formats.shapes import generate_shapes
from hvd_detect.data.keypoints import settle_keypoints
from hvd_detect.errors import InputError
from hvd_detect.models.model import Model, build_model
from hvd_detect.models.registry import ghost_group_size, resolve_model, spec_of
from hvd_detect.nn.scope import assign, values_of
from hvd_detect.runs.checkpoints import Progress
from hvd_detect.training.feed import Feed
from hvd_detect.training.planning.plan import Plan

_GROUPS = 3
# Relative. Both are well above rounding, and far below what another image's count does.
_LOSS_LIMIT, _GRADIENT_LIMIT = 1e-3, 1e-2


class _Pass(NamedTuple):
    terms: dict[str, tf.Tensor]
    updates: tf.Tensor
    gradients: dict[str, tf.Tensor]  # of the sum over the images


def check_contract(config: Config) -> None:
    spec = spec_of(config.model)
    spec.validate(config)
    settings = resolve_model(config.model)
    # A sync norm spans the ranks by design, so a ghost norm stands in for it.
    ghosts = {key: "ghost" for key, kind in spec.norms(settings).items() if kind == "sync"}
    config = replace(config, model=updated(settings, ghosts))
    group = ghost_group_size(config.model)
    split = generate_shapes("train", _GROUPS * group, spec.targets == "keypoints")
    if spec.targets == "keypoints":
        plain = dict.fromkeys(key for key in FIELDS if "keypoints." in key or "spreads" in key)
        config = settle_keypoints(updated(config, plain | {"scoring.sigmas": None}), split)
    plan = Plan(config, Path(), Dataset(split, None), (_GROUPS * group,), None, None, Progress(), 1)
    model = build_model(config.model, len(split.classes))
    batch = next(Feed(plan, rank=0).batches(_GROUPS * group, threads=1)).batch
    faults = [
        *_check_transforms(plan, batch),
        *_check_training(model, batch, group),
        *_check_predicting(model, batch),
    ]
    if not faults:
        faults += _check_16_bits(model, batch)
    if faults:
        lines = "".join(f"\n- {fault}" for fault in faults)
        raise InputError(f"{spec.title} breaks the contract of a model:{lines}")


def _check_transforms(plan: Plan, batch: Batch) -> Iterator[str]:
    """The last of two ranks must get the images that one rank has in those rows."""
    first = plan.global_batch // 2
    feed = Feed(replace(plan, local_batches=(first, plan.global_batch - first)), rank=1)
    again = next(feed.batches(plan.global_batch - first, threads=1)).batch
    expected = batch.take(list(range(first, plan.global_batch)))
    pairs: Iterable[tuple[Any, Any]] = zip(again, expected, strict=True)
    if not all(a is None or np.array_equal(a, b) for a, b in pairs):
        yield (
            "data.transforms give another image for the same seed and position. Draw only from "
            "np.random.default_rng(seed), and keep nothing from one call to the next."
        )


def _check_training(model: Model, batch: Batch, group: int) -> Iterator[str]:
    before = values_of(model.variables)
    with tf.GradientTape() as tape:
        model.training_pass(batch)
    if stray := model.find_stray(tape):
        yield stray
    after = values_of(model.variables)
    if changed := [name for name in before if not np.array_equal(before[name], after[name])]:
        yield (
            f"losses() changes {changed[0]} by itself, so each rank's copy would follow its own "
            "images. Use a MovingNormaliser."
        )
        assign(model.variables, before)
        return
    whole = _run(model, batch)
    if fault := _find_infinite(whole):
        yield f"{fault} is not finite."
        return
    if fault := _find_difference(_run(model, batch), whole):
        yield (
            f"{fault} differs between two passes over the same batch. Take random numbers from "
            "context.uniform(), which follow from each image's seed."
        )
        return
    rows = list(range(len(batch.seeds)))
    slices = [_run(model, batch.take(part)) for part in (rows[:group], rows[group:])]
    if fault := _find_difference(_joined(*slices), whole):
        yield (
            f"{fault} depends on the other images of the batch, or on an image's row in it, and so "
            "on the number of ranks. Divide by a constant, by the image's own count or by a "
            "MovingNormaliser, and reduce over no axis of images."
        )
    no_objects = batch._replace(is_object=tf.zeros_like(batch.is_object), boxes=0 * batch.boxes)
    if model.spec.targets != "classes" and (fault := _find_infinite(_run(model, no_objects))):
        yield f"{fault} is not finite for images without objects. Never divide by zero."
    try:
        compiled = tf.function(lambda x: _run(model, x), jit_compile=True, autograph=False)(batch)
    except Exception as error:  # tracing and XLA each have errors of their own
        yield f"losses() does not compile under XLA, as GPUs need: {_first_line(error)}"
        return
    if fault := _find_difference(compiled, whole):
        yield (
            f"{fault} is another under XLA. TensorFlow's random ops do that, even the stateless "
            "ones: use context.uniform()."
        )


def _check_predicting(model: Model, batch: Batch) -> Iterator[str]:
    predict = tf.function(model.predict, jit_compile=True, autograph=False)
    try:
        found = predict(batch.images, batch.sizes)
    except Exception as error:
        yield f"predict() does not compile under XLA, as GPUs need: {_first_line(error)}"
        return
    boxes, scores, labels = (np.asarray(x) for x in (found.boxes, found.scores, found.labels))
    if boxes.shape != (*scores.shape, 4) or labels.shape != scores.shape or scores.ndim != 2:
        yield "predict() must give boxes [images, n, 4], and scores and labels [images, n]."
        return
    if (np.diff(scores) > 0).any() or not ((scores >= 0) & (scores <= 1)).all():
        yield "predict() must give scores from 0 to 1, the best first, as select_detections does."
    limits = np.tile(batch.sizes.numpy()[:, None, ::-1], 2)
    if ((boxes < 0) | (boxes > limits))[scores > 0].any():
        yield "predict() gives boxes that reach beyond their image. Clip them to `sizes`."
    if (found.masks is not None) != (model.spec.targets == "masks"):
        yield 'predict() must give masks if, and only if, the spec has targets="masks".'
    if (found.keypoints is not None) != (model.spec.targets == "keypoints"):
        yield 'predict() must give keypoints if, and only if, the spec has targets="keypoints".'
    if model.spec.targets == "classes" and type(model).probabilities is Model.probabilities:
        yield 'with targets="classes", it needs a method probabilities(images).'
    # The first image, among other neighbours.
    copies = batch.take([0] * len(scores))
    if _error(predict(copies.images, copies.sizes).scores[0], scores[0]) > _LOSS_LIMIT:
        yield "predict() gives an image other scores when other images come with it."


def _check_16_bits(model: Model, batch: Batch) -> Iterator[str]:
    """Traces the model in bfloat16, which `train.precision=auto` chooses on many machines."""
    narrow = build_model(model.config, model.classes, "bfloat16", variables=model.variables)

    def both(batch: Batch) -> None:
        narrow.training_pass(batch)
        narrow.predict(batch.images, batch.sizes)

    try:
        tf.function(both, autograph=False).get_concrete_function(batch)
    except Exception as error:
        yield (
            "it fails when its layers run in 16 bits. Cast their outputs to float32 before the "
            f"losses and the boxes. {_first_line(error)}"
        )


def _run(model: Model, batch: Batch) -> _Pass:
    trainable = {name: each for name, each in model.variables.items() if each.trainable}
    with tf.GradientTape() as tape:
        terms, updates = model.training_pass(batch)
        total = tf.add_n(list(terms.values()))
    gradients = tape.gradient(total, trainable, unconnected_gradients="zero")
    return _Pass(terms, updates, tf.nest.map_structure(tf.convert_to_tensor, gradients))


def _joined(first: _Pass, second: _Pass) -> _Pass:
    """What two ranks would make of their slices."""
    return _Pass(
        {name: tf.concat([term, second.terms[name]], 0) for name, term in first.terms.items()},
        tf.concat([first.updates, second.updates], 0),
        tf.nest.map_structure(tf.add, first.gradients, second.gradients),
    )


def _find_infinite(found: _Pass) -> str | None:
    named = {f'the loss term "{name}"': term for name, term in found.terms.items()}
    named |= {f"the gradient of {name}": each for name, each in found.gradients.items()}
    return next((name for name, each in named.items() if not np.isfinite(each).all()), None)


def _find_difference(found: _Pass, expected: _Pass) -> str | None:
    for name, term in expected.terms.items():
        if _error(found.terms[name], term) > _LOSS_LIMIT:
            return f'the loss term "{name}"'
    if _error(found.updates, expected.updates) > _LOSS_LIMIT:
        return "the update of a moving variable"
    # A gradient that is zero on paper is all rounding, so each is measured against the largest.
    floor = 1e-2 * max((np.linalg.norm(x) for x in expected.gradients.values()), default=0)
    for name, gradient in expected.gradients.items():
        if _error(found.gradients[name], gradient, float(floor)) > _GRADIENT_LIMIT:
            return f"the gradient of {name}"
    return None


def _error(found: tf.Tensor, expected: tf.Tensor, floor: float = 0.0) -> float:
    size = max(float(np.linalg.norm(expected)), floor, 1e-12)
    return float(np.linalg.norm(np.subtract(found, expected))) / size


def _first_line(error: Exception) -> str:
    lines = [line for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[0][:300] if lines else ''}"
