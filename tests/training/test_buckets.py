"""Gradients in buckets and in float16, and a pass that is cut into stages."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from hvd_detect.nn.scope import Scope
from hvd_detect.training.step.buckets import Buckets, divide
from hvd_detect.training.step.stages import Staged, hold_back_products

SHAPES = [(3, 3, 4, 8), (8,), (5,), (16, 16), (), (40, 7)]


@given(st.lists(st.tuples(st.integers(1, 5000), st.booleans()), min_size=1, max_size=30))
def test_each_gradient_is_in_one_bucket_and_later_weights_go_first(weights):
    sizes, slow = zip(*weights, strict=True)
    members = divide(sizes, slow, (0.2, 0.6, 0.92))
    sent = [i for bucket in members for i in sorted(bucket)[::-1]]
    for kind in (False, True):
        expected = [i for i in range(len(sizes))[::-1] if slow[i] == kind]
        assert [i for i in sent if slow[i] == kind] == expected
    assert 1 <= len(members) <= 4 and all(members)


def test_a_heads_convolutions_are_sent_after_the_bulk_of_the_backbone():
    sizes, slow = [5, 30, 30, 25, 5, 5], [False] * 4 + [True] * 2
    assert divide(sizes, slow, (0.2, 0.5, 0.95)) == [[3], [2], [1, 5, 4], [0]]


def buckets_for(ranks, precision, overlap=True):
    scope = Scope()
    for number, shape in enumerate(SHAPES):
        scope.add(str(number), shape, 0.0)
    return Buckets(scope.store, ranks, precision, overlap)


def summed(buckets, by_rank):
    """As a ring adds them: one after the other, in the buckets' own type."""
    packed = [buckets.pack(list(map(tf.constant, gradients))) for gradients in by_rank]
    sums = [sum(rank[n].values.numpy() for rank in packed) for n in range(len(packed[0]))]
    norms = sum(np.concatenate([bucket.norms for bucket in rank]) for rank in packed)
    return buckets.unpack(list(map(tf.constant, sums)), tf.constant(norms))


def gradients_of(ranks, sizes, seed):
    random = np.random.default_rng(seed)
    pairs = list(zip(sizes, SHAPES, strict=True))
    return [[np.float32(x * random.standard_normal(shape)) for x, shape in pairs] for _ in ranks]


@given(
    st.integers(-10, 12), st.lists(st.integers(-6, 0), min_size=6, max_size=6), st.integers(2, 8)
)
@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid")
def test_in_float16_no_gradient_overflows_or_vanishes_though_it_grows(exponent, below, ranks):
    buckets = buckets_for(ranks, "float16")
    sizes = 10.0 ** (exponent + np.array(below))
    first = gradients_of(range(ranks), sizes, seed=0)
    summed(buckets, first)
    by_rank = [[np.float32(200) * each for each in rank] for rank in first]
    for index, found in enumerate(summed(buckets, by_rank)):
        parts = np.array([rank[index] for rank in by_rank], float)
        assert np.abs(found - parts.sum(0)).max() <= ranks * 2**-11 * np.abs(parts).sum(0).max()
    assert buckets.bytes == 2 * sum(int(np.prod(shape)) for shape in SHAPES)


@pytest.mark.parametrize("overlap", [True, False])
def test_in_float32_the_sum_is_exact_in_several_buckets_or_in_one(overlap):
    buckets = buckets_for(2, "float32", overlap)
    assert (len(buckets.members) > 1) == overlap
    first, second = gradients_of(range(2), [1.0] * 6, seed=1)
    for found, a, b in zip(summed(buckets, [first, second]), first, second, strict=True):
        np.testing.assert_array_equal(found, a + b)


@pytest.mark.parametrize("with_loop", [False, True])
def test_stages_give_the_gradients_of_the_whole_and_compute_each_product_once(with_loop):
    random = np.random.default_rng(0)
    weights = [tf.Variable(random.standard_normal((4, 4), np.float32)) for _ in range(3)]

    def gradients(x):
        with tf.GradientTape() as tape:
            for number, weight in enumerate(weights):
                x = tf.square(tf.tanh(x @ weight))
                x = tf.map_fn(tf.sin, x) if with_loop and not number else x
            loss = tf.reduce_mean(x)
        first, second, third = tape.gradient(loss, weights)
        return [{"loss": loss, "third": third}, {"second": second}, {"first": first}]

    x = tf.constant(random.standard_normal((2, 4), np.float32))
    staged = Staged(gradients, x)
    weights[1].assign_add(tf.ones((4, 4)))
    found = tf.function(staged, autograph=False)(x)
    for each, expected in zip(*map(tf.nest.flatten, (found, gradients(x))), strict=True):
        np.testing.assert_allclose(each, expected, rtol=1e-4, atol=1e-7)
    graphs = [
        x.run.get_concrete_function(*map(tf.TensorSpec.from_tensor, x.takes)) for x in staged.stages
    ]
    products = [sum(op.type == "MatMul" for op in x.graph.get_operations()) for x in graphs]
    assert products == ([8] if with_loop else [4, 2, 2])


def test_without_xla_a_later_groups_products_wait_for_the_earlier_group():
    weights = [tf.Variable(np.float32([[1, n], [-1, 0.5]])) for n in range(3)]

    def gradients(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.tanh(tf.tanh(x @ weights[0]) @ weights[1]) @ weights[2])
        first, second, third = tape.gradient(loss, weights)
        # Against the backward pass, which would give the third at once.
        groups = [second, third, first]
        if not tf.executing_eagerly():
            hold_back_products(groups)
            assert third.op.control_inputs == [second.op] and first.op.control_inputs == [third.op]
        return groups

    x = tf.constant([[0.1, 0.2]])
    np.testing.assert_allclose(tf.function(gradients, autograph=False)(x), gradients(x), 1e-6)
