import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from hvd_detect.geometry.anchors import spread_anchors
from hvd_detect.models.losses import box_loss, hardest
from hvd_detect.models.model import build_model
from hvd_detect.models.ssd.anchor_shapes import ssd_shapes
from hvd_detect.models.ssd.config import SsdConfig
from tests.launching import tiny_config

LOSSES = st.lists(st.tuples(st.booleans(), st.integers(0, 5)), min_size=1, max_size=9)


@given(LOSSES, st.integers(0, 12))
def test_mining_takes_the_hardest_and_no_more(pairs, quota):
    chosen, losses = zip(*pairs, strict=True)
    found = hardest(
        tf.constant([chosen]), tf.constant([losses], tf.float32), tf.constant([quota], tf.float32)
    )
    expected = sorted((loss for use, loss in pairs if use), reverse=True)[:quota]
    assert sorted(np.array(losses)[found[0]], reverse=True) == expected


@pytest.mark.parametrize(
    ("kind", "delta", "expected"),
    [("smooth_l1", 1, 3.145), ("smooth_l1", 0.25, 1.05125), ("l2", 1, 5.145), ("l1", 1, 4.7)],
)
def test_box_losses_agree_with_sums_by_hand(kind, delta, expected):
    box, deltas = tf.constant([0.0, 0, 8, 8]), tf.constant([0.5, -0.2, -3, 1])
    assert box_loss(kind, deltas, box, box, (1, 1), delta).numpy() == pytest.approx(expected)


def test_ssd_300_has_the_object_detection_apis_anchors():
    cells, shapes = (19, 10, 5, 3, 2, 1), ssd_shapes(6, SsdConfig())
    levels = [
        spread_anchors((n, n), (300, 300), 0, x, "longer")
        for n, x in zip(cells, shapes, strict=True)
    ]
    assert sum(map(len, levels)) == 1917
    np.testing.assert_allclose(levels[0][0], np.repeat([-15, 15], 2) + 150 / 19, atol=1e-4)
    np.testing.assert_allclose(levels[-1][0], [7.5, 7.5, 292.5, 292.5], atol=1e-4)


def test_the_levels_of_a_pyramid_share_kernels_but_not_norms():
    config = tiny_config("model.type=ssd", "model.ssd.form=fpn", "model.norm=ghost")
    names = {x for x in build_model(config.model, 2).variables if "box_tower/conv1/" in x}
    assert {x.partition("conv1/")[2] for x in names if x.endswith(("kernel", "mean"))} == {
        "kernel",
        "level4/mean",
        "level5/mean",
    }


def test_padding_moves_no_anchor():
    shapes = ssd_shapes(2, SsdConfig())[1]
    wide, square = (
        spread_anchors((n, 10), (side, 320), 0, shapes, "longer")
        for n, side in ((8, 240), (10, 320))
    )
    np.testing.assert_array_equal(wide, square[: len(wide)])
