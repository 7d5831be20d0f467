"""Whatever the Object Detection API accepts as a schedule gives its rates here."""

import bisect
import math

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hvd_detect.config.loading import from_yaml, to_yaml
from hvd_detect.runs.checkpoints import Progress
from hvd_detect.training.schedule import learning_rate
from tests.od_api.pipelines import config_of, pipeline_text, saved

STEPS = 14
rates, steps = st.sampled_from([0.0, 0.125, 0.25, 0.5]), st.integers(0, 6)
few = settings(max_examples=15)


def assert_rates(folders, schedule, expected):
    """Where `expected` gives None, the API's own rate is not a number."""
    config = config_of(saved(folders.getbasetemp(), pipeline_text(steps=STEPS, schedule=schedule)))
    optimizer = from_yaml(to_yaml(config), "config.yaml").optimizer
    for step in (step for step in range(STEPS) if expected(step) is not None):
        found = learning_rate(optimizer, 4, Progress(step, 4 * step), STEPS)
        assert found == pytest.approx(expected(step), abs=1e-7), step


@few
@given(rates, rates, steps, steps, steps)
@example(0.5, 0.125, 4, 0, 0)
@example(0.5, 0.125, 2, 6, 3)
def test_cosine(tmp_path_factory, base, first, warmup, hold, beyond):
    first, total = min(first, base), warmup + beyond

    def expected(step):
        if step > total:
            return 0
        if step < warmup:
            return first + (base - first) * step / warmup
        if hold and step <= warmup + hold:
            return base
        length = total - warmup - hold
        return (
            base * (1 + math.cos(math.pi * (step - warmup - hold) / length)) / 2 if length else None
        )

    schedule = f"""cosine_decay_learning_rate {{ learning_rate_base: {base} total_steps: {total}
      warmup_learning_rate: {first} warmup_steps: {warmup} hold_base_rate_steps: {hold} }}"""
    assert_rates(tmp_path_factory, schedule, expected)


@few
@given(rates, st.sampled_from([0.0, 0.5, 1.0, 1.5]), rates, steps, rates)
@example(0.125, 1.5, 0.5, 3, 0.25)
def test_exponential(tmp_path_factory, base, factor, burn_in, length, least):
    def expected(step):
        rate = burn_in or base if step < length else base * factor ** ((step - length) // 2)
        return max(rate, least)

    schedule = f"""exponential_decay_learning_rate {{ initial_learning_rate: {base} decay_steps: 2
      decay_factor: {factor} burnin_learning_rate: {burn_in} burnin_steps: {length}
      min_learning_rate: {least} }}"""
    assert_rates(tmp_path_factory, schedule, expected)


@few
@given(rates, st.dictionaries(st.integers(1, 12), rates, min_size=1, max_size=3), st.booleans())
@example(0.0, {3: 0.5}, False)
@example(0.5, {4: 0.0, 8: 0.25}, True)
def test_manual(tmp_path_factory, first, later, warmup):
    starts = sorted(later)

    def expected(step):
        if warmup and step < starts[0]:
            return first + (later[starts[0]] - first) * step / starts[0]
        return [first, *map(later.get, starts)][bisect.bisect(starts, step)]

    listed = " ".join(f"schedule {{ step: {x} learning_rate: {later[x]} }}" for x in starts)
    options = f"initial_learning_rate: {first} warmup: {str(warmup).lower()} {listed}"
    assert_rates(tmp_path_factory, f"manual_step_learning_rate {{ {options} }}", expected)
