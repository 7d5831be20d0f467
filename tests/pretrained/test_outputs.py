"""Our models on other libraries' weights, against what those libraries compute."""

import os

import numpy as np
import pytest
import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.models.backbones.dinov2 import Dinov2
from hvd_detect.nn.scope import Scope, assign
from hvd_detect.weights.pretrained.coco import COCO
from hvd_detect.weights.pretrained.opening import open_published
from hvd_detect.weights.pytorch import import_dinov2
from tests.pretrained import generated
from tests.pretrained.generated import picture, read_reference, write_model
from tests.pretrained.hub import or_skip

LENGTHY = pytest.mark.lengthy
TRAIN_LABEL = list(COCO).index(7)


def load(name, tmp_path):
    """With GENERATED_MODELS set to make_references's SCRATCH, it reads the libraries' own files."""
    if scratch := os.environ.get("GENERATED_MODELS"):
        path = f"{scratch}/{name}{'' if 'dfine' in name else '.pth'}"
    else:
        path = write_model(name, tmp_path)
    return open_published(path).as_trained().load_model()


def assert_close(found, expected):
    print(f"{abs(np.asarray(found) - expected).max():.0e}", end=" ")
    assert np.std(expected) > 0.02
    np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "name", ["dfine_n", *(pytest.param(f"dfine_{size}", marks=LENGTHY) for size in "smlx")]
)
def test_dfine_gives_transformers_outputs(name, tmp_path):
    model, expected = load(name, tmp_path), read_reference(name)
    for shape, size in generated.DFINE_PICTURES.items():
        found = model._forward(tf.constant(picture(*size)[None]), None)
        ours = np.hstack([found.boxes[-1][0], found.logits[-1][0, :, ::16]])
        theirs = np.hstack([expected[f"{shape}/boxes"], expected[f"{shape}/logits"]])
        # Cells whose scores differ only by rounding come in either order.
        order = abs(theirs[:, None] - ours).max(axis=2).argmin(axis=1)
        assert np.mean(order == np.arange(len(order))) > 0.9
        assert_close(ours[order], theirs)


@LENGTHY
@pytest.mark.parametrize("name", ["retinanet", "faster_rcnn", "mask_rcnn"])
def test_torchvisions_detectors_give_its_outputs(name, tmp_path):
    model, expected = load(name, tmp_path), read_reference(name)
    for shape, size in generated.TORCHVISION_PICTURES.items():
        images, regions = tf.constant(picture(*size)[None]), tf.constant([generated.REGIONS])
        if name == "retinanet":
            logits, deltas, anchors = model._forward(images)
            order = np.arange(len(anchors)).reshape(-1, 3, 3).swapaxes(1, 2).ravel()[::29]
            logits, raw = logits[..., TRAIN_LABEL], {}
        else:
            maps, (logits, deltas, anchors, *_) = model._first_stage(images)
            order = np.arange(0, len(anchors), 29)
            region_logits, region_deltas = model._box_head._forward(maps, regions)
            raw = {"region_logits": region_logits[0]}
            raw["region_deltas"] = region_deltas[0, :, TRAIN_LABEL]
            expected[f"{shape}/region_logits"] = expected[f"{shape}/region_logits"][:, [*COCO, 0]]
        if name == "mask_rcnn":
            raw["masks"] = model._mask_head.logits(maps, regions, [[TRAIN_LABEL] * 4])[0, :2]
        by_anchor = {"logits": logits[0], "deltas": deltas[0], "anchors": anchors}
        for key, value in (raw | {k: v.numpy()[order] for k, v in by_anchor.items()}).items():
            assert_close(value, expected[f"{shape}/{key}"])


def test_detr_gives_transformers_outputs_whatever_the_padding():
    model = or_skip(lambda: open_published("pretrained:detr_r50")).as_trained().load_model()
    canvas = np.pad(picture(203, 301), [(0, 53), (0, 19), (0, 0)], constant_values=114)
    decoded = model._decode(tf.constant(canvas[None]), tf.constant([[203, 301]]))
    (logits,), (boxes,) = model._heads(decoded[-1])
    expected = read_reference("detr_r50")
    assert_close(logits.numpy()[:, [0, 79, 80]], expected["logits"])
    assert_close(boxes, expected["boxes"])


def test_dinov2_gives_transformers_map_of_the_picture_at_seven_eighths():
    scope = Scope()
    backbone = Dinov2(scope.child("backbone"), ModelConfig(frozen_stages=0), "maps")
    variables = scope.store.variables
    assign(variables, or_skip(lambda: import_dinov2("facebook/dinov2-small", variables)).arrays)
    found = backbone(tf.constant(picture(96, 160)[None]))[4].numpy()
    assert_close(found.reshape(60, -1)[:, ::16], read_reference("dinov2_small")["map"])
    maps = backbone(tf.constant(picture(50, 70)[None]))
    assert [tuple(x.shape[1:3]) for x in maps.values()] == [(13, 18), (7, 9), (4, 5), (2, 3)]
