import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from hvd_detect.geometry.hungarian import cheapest_assignment

SOLVERS = {xla: tf.function(cheapest_assignment, jit_compile=xla) for xla in (False, True)}


@pytest.mark.parametrize("xla", SOLVERS)
@given(
    shape=st.sampled_from([(7, 12), (9, 4)]),
    values=st.sampled_from([1, 2, 5, 1000]),
    share=st.sampled_from([0.0, 0.5, 1.0]),
    seed=st.integers(0, 2**16),
)
@example(shape=(9, 4), values=2, share=1.0, seed=0)
@example(shape=(7, 12), values=1, share=0.0, seed=0)
def test_the_cost_is_scipys_with_ties_no_targets_and_too_many(xla, shape, values, share, seed):
    random = np.random.default_rng(seed)
    # All rows prefer the same columns, so that few keep their first choice.
    costs = random.integers(0, values, (6, *shape)) + random.integers(-values, values, shape[1])
    is_real = random.random((6, shape[0])) < share
    owners = SOLVERS[xla](tf.constant(costs / 8, tf.float32), tf.constant(is_real)).numpy()
    for cost, real, owner in zip(costs, is_real, owners, strict=True):
        rows, columns = owner[owner >= 0], np.flatnonzero(owner >= 0)
        assert len(set(rows)) == len(rows) == min(real.sum(), shape[1]) and real[rows].all()
        assert cost[rows, columns].sum() == cost[real][linear_sum_assignment(cost[real])].sum()


def test_costs_that_are_not_finite_are_avoided_and_end_the_search():
    costs = np.array([[[np.nan, 1, 2], [np.inf, 1, 9]], [[np.nan] * 3] * 2], np.float32)
    owners = cheapest_assignment(tf.constant(costs), tf.ones([2, 2], tf.bool))
    assert owners.numpy().tolist() == [[-1, 1, 0], [0, 1, -1]]
