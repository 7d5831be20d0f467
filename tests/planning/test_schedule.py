import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvd_detect.config.schema import OptimizerConfig, TrainConfig
from hvd_detect.errors import InputError
from hvd_detect.training.planning.local_batches import divide_batch, divide_into_passes
from hvd_detect.training.schedule import (
    Progress,
    last_step,
    learning_rate,
    peak_rate,
)

counts = st.integers(1, 200)


@given(counts, counts)
def test_a_global_batch_is_divided_evenly_and_whole(batch, ranks):
    shares = divide_batch(TrainConfig(batch_per_rank=None, global_batch=batch), ranks)
    assert (len(shares), sum(shares)) == (ranks, batch)
    assert max(shares) - min(shares) <= 1


@given(st.integers(0, 200), counts)
def test_micro_batches_cover_the_share_without_a_wasted_pass(share, most):
    passes, size = divide_into_passes(share, most)
    assert size <= most and (passes - 1) * most < max(share, 1) <= passes * size


def test_a_list_of_shares_must_fit_the_ranks_unless_the_run_is_resumed():
    config = TrainConfig(batch_per_rank=(3, 2, 1))
    assert divide_batch(config, 3) == divide_batch(config, 3, kept_batch=6) == (3, 2, 1)
    assert divide_batch(config, 2, kept_batch=6) == (3, 3)
    with pytest.raises(InputError, match="lists 3 sizes, but there are 2 ranks"):
        divide_batch(config, 2)


def test_epochs_count_images_even_where_the_batch_changes():
    assert last_step(TrainConfig(epochs=10), 205, 8, Progress()) == 257
    assert last_step(TrainConfig(epochs=10), 205, 16, Progress(100, 800)) == 100 + 79


@pytest.mark.parametrize(("scaling", "rate"), [("linear", 0.4), ("sqrt", 0.2), ("none", 0.1)])
def test_the_rate_scales_with_the_batch(scaling, rate):
    config = OptimizerConfig(learning_rate=0.1, reference_batch=4, scaling=scaling)
    assert peak_rate(config, 16) == pytest.approx(rate)


@pytest.mark.parametrize(
    ("decay", "rates"), [("cosine", [0.1, 0.5, 0.0955, 0.0245]), ("step", [0.1, 1, 0.1, 0.01])]
)
def test_warm_up_and_decay(decay, rates):
    config = OptimizerConfig(learning_rate=1, reference_batch=8, warmup_steps=10, decay=decay)
    found = [learning_rate(config, 8, Progress(step, 8 * step), 100) for step in (0, 50, 80, 90)]
    assert found == pytest.approx(rates, abs=1e-4)


def test_decay_follows_images_not_steps():
    config = OptimizerConfig(learning_rate=1, scaling="none", warmup_steps=0)
    assert learning_rate(config, 40, Progress(step=50, position=400), end=60) == pytest.approx(0.5)


@pytest.mark.parametrize(("staircase", "rate"), [(True, 0.25), (False, 0.5**2.5)])
def test_exponential_decay_counts_steps_of_the_reference_batch(staircase, rate):
    decay = {"decay": "exponential", "decay_steps": 20, "decay_factor": 0.5, "staircase": staircase}
    config = OptimizerConfig(learning_rate=1, scaling="none", warmup_steps=0, **decay)
    assert learning_rate(config, 40, Progress(10, 400), end=60) == pytest.approx(rate)
