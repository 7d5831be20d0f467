"""Each shipped config keeps the tensors and the first step that it was released with."""

import json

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
def test_a_shipped_config_keeps_its_tensors_and_its_first_losses(name, tmp_path):
    expected, found = json.loads(PINS.read_text())[name], first_step(name, tmp_path)
    assert found["tensors"] == expected["tensors"]
    # Through many ghost norms, the gradient amplifies another CPU's rounding.
    norms = found["losses"].pop("gradient_norm"), expected["losses"].pop("gradient_norm")
    assert found["losses"] == pytest.approx(expected["losses"], rel=2e-4)
    assert norms[0] == pytest.approx(norms[1], rel=0.02)
