"""Each shipped config takes a step, and keeps the tensors that it was released with."""

import json
import math

import pytest

from tests.released.first_steps import PINNED, PINS, first_step

QUICK = ("demo", "r18_small", "dinov2_small", "auto_small")


@pytest.mark.parametrize(
    "name",
    [
        name if name.endswith(QUICK) else pytest.param(name, marks=pytest.mark.lengthy)
        for name in PINNED
    ],
)
def test_a_shipped_config_takes_a_step_and_keeps_its_tensors(name, tmp_path):
    record, tensors = first_step(name, tmp_path)
    assert tensors == json.loads(PINS.read_text())[name]
    assert 0 < record["loss"] < math.inf
    assert 0 < record["gradient_norm"] < math.inf
