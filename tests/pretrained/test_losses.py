"""DETR's and D-FINE's losses, against their authors' criteria on the same predictions."""

import json

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from hvd_detect.geometry.boxes import to_corners
from hvd_detect.models.detr.config import DetrConfig, DFineConfig
from hvd_detect.models.detr.denoising import disturb
from hvd_detect.models.detr.detr import detr_terms
from hvd_detect.models.detr.dfine_losses import (
    Outputs,
    denoising_terms,
    match_outputs,
    matched_terms,
)
from hvd_detect.models.detr.edges import EdgeBins
from hvd_detect.models.detr.set_loss import GroundTruth
from hvd_detect.nn.context import ForwardContext
from tests.pretrained.generated import BATCHES, CLASSES, FOLDER, PAIRS, QUERIES, predictions

THEIRS = json.loads((FOLDER / "losses.json").read_text())


def case(counts):
    made = predictions(counts, QUERIES, 0)
    is_object = np.arange(6) < np.array(counts)[:, None]
    fields = made["truth"], made["labels"], is_object, np.zeros_like(is_object)
    return made, GroundTruth(*map(tf.constant, fields)), np.float32(np.mean(counts))


def context(images):
    return ForwardContext(tf.range(images, dtype=tf.int64))


def means(terms, prefix=""):
    return {prefix + name: float(tf.reduce_mean(each)) for name, each in terms.items()}


@pytest.mark.parametrize("batch", BATCHES)
def test_detrs_terms_are_the_authors(batch):
    made, truth, objects = case(BATCHES[batch])
    logits = tf.pad(made["logits"], [[0, 0]] * 3 + [[0, 1]])
    terms = detr_terms(logits, tf.constant(made["boxes"]), truth, objects, DetrConfig())
    assert means(terms) == pytest.approx(THEIRS["detr"][batch], rel=1e-5)


@pytest.mark.parametrize("batch", BATCHES)
def test_dfines_terms_are_the_authors_where_the_normalisers_are(batch):
    counts, config = BATCHES[batch], DFineConfig()
    made, truth, objects = case(counts)
    found = Outputs(*(tf.unstack(made[name]) for name in Outputs._fields))
    slots, united = match_outputs(found, truth, config)
    normalisers = objects, np.float32(np.sum(united >= 0) / len(counts))
    terms = means(matched_terms(found, slots, united, truth, normalisers, config))
    if len(set(counts)) == 1:
        noisy, count = disturb(truth, CLASSES, PAIRS, context(len(counts))), counts[0]
        # Their queries run group by group: its positives, and then its negatives.
        places = 2 * count * noisy.group + np.tile(noisy.slots[:, :PAIRS], 2)
        places = np.maximum(places + count * (np.arange(2 * PAIRS) >= PAIRS), 0)
        theirs = predictions(counts, 2 * count * (PAIRS // count), 1)
        parts = theirs["logits"][1:], theirs["boxes"][1:], theirs["edges"]
        denoised = Outputs(*([tf.gather(x, places, batch_dims=1) for x in part] for part in parts))
        terms |= means(
            denoising_terms(denoised, noisy, united, truth, objects, config), "denoising "
        )
    if len(counts) > 1:
        # Its weights are each image's here, and the batch's there.
        terms = {name: value for name, value in terms.items() if "distillation" not in name}
    assert len(terms) == {"one": 10, "alike": 8, "unlike": 4}[batch]
    assert terms == pytest.approx({name: THEIRS["dfine"][batch][name] for name in terms}, rel=1e-5)


@given(st.lists(st.integers(0, 6), min_size=2, max_size=2), st.integers(1, 9))
def test_denoising_repeats_each_object_alike_and_hides_the_answers(counts, pairs):
    _, truth, _ = case(counts)
    noisy = disturb(truth, CLASSES, pairs, context(2))
    is_seen = noisy.is_seen(ordinary=3).numpy()
    assert is_seen[..., -3:].all() and not is_seen[:, -3:, :-3].any()
    for image, count in enumerate(counts):
        slots, group = noisy.slots[image].numpy(), noisy.group[image].numpy()
        used = min(count, pairs)
        repeats = np.unique(slots[slots >= 0], return_counts=True)[1]
        assert repeats.tolist() == [pairs // max(used, 1)] * used and slots.max() < count
        assert (is_seen[image, :-3, :-3] == ((group[:, None] == group) & (group >= 0))).all()
        boxes = truth.boxes[image].numpy()[slots[slots >= 0]]
        moved = abs(to_corners(noisy.boxes[image]).numpy()[slots >= 0] - to_corners(boxes))
        assert np.all(moved <= np.tile(boxes[:, 2:], 2) / 2 + 1e-6)


@given(st.sampled_from([5, 17, 33]), st.floats(1, 8), st.integers(0, 100))
def test_a_boxs_target_bins_give_that_box_back(bins, spread, seed):
    first = np.float32([[[0.5, 0.4, 0.3, 0.2]]])
    box = first + np.random.default_rng(seed).uniform(-0.1, 0.1, 4).astype(np.float32)
    edges = EdgeBins(bins, spread)
    np.testing.assert_allclose(
        edges.boxes(tf.math.log(edges.targets(box, first)), first), box, 1e-4
    )
