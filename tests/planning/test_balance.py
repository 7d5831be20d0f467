import itertools
import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hvd_detect.training.balancing import StepTimes, balanced_batches, find_straggler
from hvd_detect.training.planning.local_batches import divide_into_passes

RANKS = st.lists(st.tuples(st.integers(1, 4), st.floats(0.1, 1)), min_size=2, max_size=3)


@given(RANKS, st.integers(1, 4))
def test_no_division_of_the_batch_is_clearly_faster_than_the_one_chosen(ranks, micro_batch):
    shares, per_image = zip(*ranks, strict=True)

    def seconds(division):
        return np.multiply(
            per_image, [math.prod(divide_into_passes(n, micro_batch)) for n in division]
        )

    divisions = itertools.product(range(sum(shares) + 1), repeat=len(shares))
    fastest = min(seconds(each).max() for each in divisions if sum(each) == sum(shares))
    chosen = balanced_batches(shares, seconds(shares), micro_batch)
    assert sum(chosen or shares) == sum(shares)
    assert seconds(chosen or shares).max() <= fastest * (1.000001 if chosen else 1.080001)


def test_a_rank_at_half_speed_gets_half_the_images_and_keeps_them():
    assert balanced_batches((12, 12), (1.0, 2.0), 12) == (16, 8)
    assert balanced_batches((16, 8), (1.36, 1.30), 12) is None


def test_compiling_and_one_hiccup_make_no_straggler():
    times = StepTimes()
    steps = [[0.0, 9.0]] * 9 + [[1.0, 9.0]] + [[1.0, 1.1]] * 7
    (usual,) = [found for step in steps if (found := times.add(np.array(step))) is not None]
    assert find_straggler(usual) is None
    assert find_straggler(np.array([1.0, 2.0, 1.0])) == (1, 2.0)
