import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from hvd_detect.geometry.matching import Matches, match
from hvd_detect.geometry.sampling import random_priority, subsample_labels
from tests.geometry import references
from tests.geometry.references import box_lists


def check_against_definition(candidates, objects, ignored, rescue):
    boxes = np.concatenate([objects, ignored, np.zeros((2, 4), np.float32)])
    kinds = np.repeat([0, 1, 2], [len(objects), len(ignored), 2])[None]
    inputs = map(tf.constant, (candidates[None], boxes[None], kinds == 0, kinds == 1))
    slots, is_object, is_negative = (x.numpy()[0] for x in match(*inputs, (0.25, 0.5), rescue))

    ious = np.reshape([references.iou(c, o) for c in candidates for o in objects], (len(slots), -1))
    for index, candidate in enumerate(candidates):
        best = ious[index].max(initial=0)
        best_of = (ious[index] == ious.max(axis=0)) & (ious[index] > 0) & (rescue != "off")
        if rescue == "first":
            best_of &= ious.argmax(axis=0) == index
        wanted = best >= 0.5 or best_of.any()
        hidden = any(
            references.shared(candidate, i) > references.area(candidate) / 2 for i in ignored
        )
        assert is_object[index] == wanted
        assert is_negative[index] == (best < 0.25 and not wanted and not hidden)
        if rescue == "first" and best_of.any():
            assert slots[index] == best_of.argmax()
        elif wanted:
            assert ious[index, slots[index]] == pytest.approx(best)


@given(box_lists(1, 30), box_lists(), box_lists(0, 2), st.sampled_from(["tied", "first", "off"]))
def test_matching_follows_its_definition(candidates, objects, ignored, rescue):
    check_against_definition(candidates, objects, ignored, rescue)


@pytest.mark.parametrize("rescue", ["tied", "first"])
def test_matching_takes_hundreds_of_objects(rescue):
    corners = np.random.default_rng(0).integers(0, 200, (400, 2))
    boxes = np.hstack([corners, corners + 12]).astype(np.float32)
    check_against_definition(boxes[:100], boxes[50:390], boxes[390:], rescue)


@given(st.lists(st.sampled_from("ob-"), min_size=1, max_size=60), st.integers(0, 2**32 - 1))
def test_a_sample_has_its_objects_first_and_ignores_the_order_of_the_list(kinds, seed):
    kinds = np.array(kinds)

    def chosen(ids):
        matches = Matches(None, *(tf.constant(kinds[ids][None] == kind) for kind in "ob"))
        priority = random_priority(tf.constant([seed], tf.int64), ids[None], purpose=1)
        index, is_object, is_used = (
            x.numpy()[0] for x in subsample_labels(matches, priority, 16, 0.25)
        )
        assert (is_object == (kinds[ids[index]] == "o") & is_used).all()
        return ids[index[is_used]].tolist()

    ids = chosen(np.arange(len(kinds)))
    objects = min((kinds == "o").sum(), 4)
    assert "".join(kinds[ids]) == "o" * objects + "b" * min((kinds == "b").sum(), 16 - objects)
    assert len(set(ids)) == len(ids)
    assert chosen(np.arange(len(kinds))[::-1]) == ids


def test_priorities_are_fair_and_the_same_under_xla():
    seeds, ids = tf.range(4000, dtype=tf.int64), tf.range(-4, 4)[None]
    priorities = random_priority(seeds, ids, 1).numpy()
    assert np.bincount(priorities.argmax(axis=1)) == pytest.approx([500] * 8, rel=0.15)
    compiled = tf.function(random_priority, jit_compile=True, autograph=False)
    assert (compiled(seeds, ids, 1).numpy() == priorities).all()
    assert (random_priority(seeds, ids, 2).numpy() != priorities).all()
