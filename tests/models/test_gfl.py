"""Where GFL puts its boxes: on canvases of other shapes, and from passes at several zooms."""

import numpy as np
import pytest
import tensorflow as tf

from hvd_detect.config.loading import make_config, read_settings
from hvd_detect.geometry.anchors import cell_centres


@pytest.mark.parametrize("name", ["auto_large", "gfl_dinov2_small"])
@pytest.mark.parametrize("stride", [8, 16, 32, 64])
def test_a_cell_of_dinov2_keeps_its_centre_when_the_canvas_is_turned(name, stride):
    """A cell sees the same patches on either canvas, so a moved centre would move its box."""
    anchors = make_config(read_settings(name)).model.anchors
    wide, tall = (cell_centres((2, 2), x, stride, anchors) for x in [(336, 448), (448, 336)])
    np.testing.assert_array_equal(wide, tall)
