"""Where GFL puts its boxes: on canvases of other shapes, and from zoomed and mirrored passes."""

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from hvd_detect.config.loading import make_config, read_settings
from hvd_detect.geometry.anchors import cell_centres
from hvd_detect.models.model import build_model
from hvd_detect.serving.heads import decode_heads, describe_heads, head_outputs
from hvd_detect.serving.signature import raw_outputs
from tests.launching import tiny_config

CANVAS = (48, 64)
IMAGE = np.random.default_rng(0).uniform(0, 255, (*CANVAS, 3)).astype(np.float32)
# With these, every cell's box is a detection.
KEEP_ALL = "model.detections.nms_iou=1", "model.detections.limit=60"


@pytest.mark.parametrize("name", ["auto_large", "gfl_dinov2_small"])
@pytest.mark.parametrize("stride", [8, 16, 32, 64])
def test_a_cell_of_dinov2_keeps_its_centre_when_the_canvas_is_turned(name, stride):
    """A cell sees the same patches on either canvas, so a moved centre would move its box."""
    anchors = make_config(read_settings(name)).model.anchors
    wide, tall = (cell_centres((2, 2), x, stride, anchors) for x in [(336, 448), (448, 336)])
    np.testing.assert_array_equal(wide, tall)


def model_with(zooms, *overrides):
    """Every such model has the same weights, which follow from the seed."""
    config = tiny_config("model.type=gfl", f"model.gfl.zooms={zooms}", *KEEP_ALL, *overrides)
    return build_model(config.model, classes=1)


def found_by(model, image):
    return model.predict(image[None], tf.constant([image.shape[:2]])).row(0)


def enlarged(height, width):
    channels = [Image.fromarray(IMAGE[..., channel]) for channel in range(3)]
    return np.stack([x.resize((width, height), Image.Resampling.BILINEAR) for x in channels], -1)


def found_in_mirror(model, image):
    found = found_by(model, image[:, ::-1])
    left, top, right, bottom = np.transpose(found.boxes)
    width = image.shape[1]
    return found._replace(boxes=np.stack([width - right, top, width - left, bottom], 1))


@pytest.mark.parametrize(("mirror", "second_pass"), [(False, found_by), (True, found_in_mirror)])
def test_two_zooms_find_what_the_model_finds_in_the_image_and_in_an_enlarged_copy(
    mirror, second_pass
):
    plain = model_with([1])
    own = found_by(plain, IMAGE)
    larger = second_pass(plain, enlarged(80, 96))
    boxes = np.concatenate([own.boxes, larger.boxes * [64 / 96, 48 / 80, 64 / 96, 48 / 80]])
    scores = np.concatenate([own.scores, larger.scores])
    count = np.count_nonzero(scores)
    best = np.argsort(-scores)[:count]

    found = found_by(model_with([1, 1.5], f"model.gfl.mirror={mirror}"), IMAGE)
    assert np.count_nonzero(found.scores) == count > np.count_nonzero(larger.scores)
    np.testing.assert_allclose(found.scores[:count], scores[best], rtol=1e-4)
    np.testing.assert_allclose(found.boxes[:count], boxes[best], atol=1e-2)


@pytest.mark.parametrize("zoom", [0.6, 1.3, 1.45, 1.9])
def test_no_zoom_moves_the_centres_that_follow_the_canvas(zoom):
    """Each stride divides this canvas, so a level's first anchor starts at the corner."""
    model = model_with([zoom], "model.anchors.offset=cell")
    for level in describe_heads(model, (64, 96))["levels"]:
        assert level["anchors"][0][:2] == [0, 0]


def test_masks_are_read_from_the_first_pass_at_its_zoom():
    expected = found_by(model_with([1], "model.type=mask_gfl"), enlarged(80, 96))
    found = found_by(model_with([1.5], "model.type=mask_gfl"), IMAGE)
    assert expected.masks[:10].std() > 0.01
    np.testing.assert_allclose(found.masks[:10], expected.masks[:10], atol=1e-3)


def test_the_raw_heads_of_all_zooms_decode_to_the_models_candidates():
    model = model_with([1, 1.5, 1.3], "model.gfl.mirror=true")
    images = tf.constant(IMAGE[None])
    decoding = describe_heads(model, CANVAS)
    maps = {name: x.numpy() for name, x in head_outputs(model, images, decoding).items()}
    decoded = decode_heads(maps, decoding, CANVAS)
    for name, expected in raw_outputs(model, images, tf.constant([CANVAS])).items():
        np.testing.assert_allclose(decoded[name], expected, atol=1e-4)
