"""Models that users trained with transformers or torchvision, as those libraries save them."""

import json
import re

import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import load_file, save_file

from hvd_detect.errors import InputError
from hvd_detect.models.backbones.specs import backbone_of
from hvd_detect.models.detr.config import DFineConfig
from hvd_detect.models.detr.dfine import _DecoderLayer
from hvd_detect.models.detr.recipes import dfine_recipe
from hvd_detect.models.model import build_model
from hvd_detect.models.registry import resolve_model
from hvd_detect.nn.deformable import Memory
from hvd_detect.nn.scope import Scope, values_of
from hvd_detect.weights.loading import load_first_weights
from hvd_detect.weights.pretrained import catalogue
from hvd_detect.weights.pretrained.opening import open_published
from hvd_detect.weights.pretrained.transformers import convert_transformers
from tests.launching import tiny_config
from tests.pretrained.generated import picture, tensor, write_model

HEAD = re.compile(r"model\.decoder\.((?:class|bbox)_embed\.(\d)\..*)")
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


@pytest.fixture
def dfine(tmp_path):
    return write_model("dfine_n", tmp_path / "dfine")


def test_heads_that_transformers_tied_and_saved_once_serve_every_layer(dfine):
    """transformers 5.0 leaves only class_embed.0 and bbox_embed.0 in the file."""
    untied, saved = convert_transformers(dfine).arrays, load_file(dfine / "model.safetensors")
    for head in filter(None, map(HEAD.fullmatch, list(saved))):
        value = saved.pop(head[0])
        if head[2] == "0":
            saved[head[1]] = value
    save_file(saved, dfine / "model.safetensors")
    config = json.loads((dfine / "config.json").read_text())
    (dfine / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    tied = convert_transformers(dfine).arrays
    assert tied.keys() == untied.keys()
    for name, value in tied.items():
        first = re.sub(r"layer\d/(classes|edges)", r"layer0/\1", name)
        np.testing.assert_array_equal(value, untied[first], name)


def test_of_two_copies_of_a_head_the_decoders_counts_in_any_order(dfine, monkeypatch):
    """Untied, transformers 5.27 saves a second set of heads, which it never runs."""
    expected, saved = convert_transformers(dfine).arrays, load_file(dfine / "model.safetensors")
    idle = {head[1]: 0 * saved[head[0]] for head in filter(None, map(HEAD.fullmatch, saved))}
    monkeypatch.setattr("hvd_detect.weights.pytorch.load_file", lambda _: saved | idle)
    np.testing.assert_equal(convert_transformers(dfine).arrays, expected)


@pytest.mark.parametrize(
    ("processor", "prepared"),
    [
        ({"do_normalize": False, **IMAGENET}, lambda x: x / 255),
        (
            {"do_normalize": True, **IMAGENET},
            lambda x: (x / 255 - IMAGENET["image_mean"]) / IMAGENET["image_std"],
        ),
        (
            {"do_normalize": True, "do_rescale": False, "image_mean": 100, "image_std": 50},
            lambda x: (x - 100) / 50,
        ),
        ({"rescale_factor": 1 / 128}, lambda x: x / 128),
    ],
)
def test_a_model_gets_the_pixels_that_its_processor_gave_it(dfine, processor, prepared):
    (dfine / "preprocessor_config.json").write_text(json.dumps(processor))
    source = open_published(dfine).config.model
    # A run that starts from it, with a config of its own.
    own = tiny_config("model.backbone=hgnet_v2_b0", "model.backbone_width=64").model
    own = resolve_model(own, source)
    pixels = picture(8, 8)[None].astype(np.float32)
    found = backbone_of(own).build(Scope(), own).pixels(tf.constant(pixels))
    np.testing.assert_allclose(found, prepared(pixels), atol=1e-5)


def test_a_backbone_is_not_given_other_pixels_than_it_learnt_on(dfine):
    (dfine / "preprocessor_config.json").write_text(json.dumps({"do_normalize": True}))
    settings = ["model.backbone=hgnet_v2_b0", "model.backbone_width=64", f"model.weights={dfine}"]
    with pytest.raises(InputError, match=r"needs .*model\.pixel_mean") as refusal:
        load_first_weights(build_model(tiny_config(*settings).model, 1), ["a"], [])
    settings += re.findall(r"model\.pixel_\w+=\[.*?\]", str(refusal.value))
    load_first_weights(build_model(tiny_config(*settings).model, 1), ["a"], [])


def test_dfines_decoder_survives_an_overflow_of_float16():
    scope = Scope()
    layer = _DecoderLayer(scope, DFineConfig(width=16, heads=2, mlp_width=16), (2,), 1)
    scope.store.variables["mlp/dense1/bias"].assign(np.full(16, 100, np.float32))
    kernel = np.zeros((16, 16), np.float32)
    kernel[:, :2] = 1000, -1000
    scope.store.variables["mlp/dense2/kernel"].assign(kernel)
    x, boxes = tf.ones([1, 3, 16], tf.float16), tf.fill([1, 3, 4], 0.5)
    found = layer(x, x, boxes, Memory.of([tf.ones([1, 2, 2, 16])]), None)
    # The layer norm of 65504, -65504 and 14 small numbers.
    np.testing.assert_allclose(found[0, 0], [8**0.5, -(8**0.5), *[0] * 14], atol=5e-3)


@pytest.mark.parametrize(
    ("backbone", "width", "base_lr", "backbone_lr"),
    [
        ("b0", 128, 8e-4, None),
        ("b0", 256, 2.5e-4, None),
        ("b2", 256, 1.5e-4, None),
        ("b4", 256, 1.6e-4, 1e-5),
        ("b5", 256, 2e-4, 2e-6),
    ],
)
def test_dfines_rates_are_the_peaks_of_dfine_segs_schedule(backbone, width, base_lr, backbone_lr):
    """The arguments are from its config.yaml. Its schedule ignores backbone_lr for N, S and M."""
    settings = f"model.backbone=hgnet_v2_{backbone}", "model.backbone_width=64"
    recipe = dfine_recipe(tiny_config(*settings, f"model.dfine.width={width}").model)
    rate = recipe["optimizer.learning_rate"]
    assert rate == pytest.approx(2 * base_lr)
    backbone_rate = rate * recipe["optimizer.rate_factors.backbone"]
    assert backbone_rate == pytest.approx(2 * (backbone_lr or base_lr))


def write_retinanet(path):
    """A narrow RetinaNet on ResNet-18 under torchvision's names, whose first channel is dead."""
    shapes = {}

    def add(conv, outputs, inputs, size, norm=None):
        shapes[f"{conv}.weight"] = outputs, inputs, size, size
        kinds = "weight", "bias", "running_mean", "running_var"
        for name in [f"{norm}.{kind}" for kind in kinds] if norm else [f"{conv}.bias"]:
            shapes[name] = (outputs,)

    add("backbone.body.conv1", 8, 3, 7, "backbone.body.bn1")
    inputs = 8
    for stage, width in enumerate((8, 16, 32, 64), 1):
        for block in (f"backbone.body.layer{stage}.{number}" for number in range(2)):
            add(f"{block}.conv1", width, inputs, 3, f"{block}.bn1")
            add(f"{block}.conv2", width, width, 3, f"{block}.bn2")
            if inputs != width:
                add(f"{block}.downsample.0", width, inputs, 1, f"{block}.downsample.1")
            inputs = width
    for number, width in enumerate((16, 32, 64)):
        add(f"backbone.fpn.inner_blocks.{number}.0", 8, width, 1)
        add(f"backbone.fpn.layer_blocks.{number}.0", 8, 8, 3)
    for level in (6, 7):
        add(f"backbone.fpn.extra_blocks.p{level}", 8, 8, 3)
    for number in range(4):
        add(f"head.classification_head.conv.{number}.0", 8, 8, 3)
        add(f"head.regression_head.conv.{number}.0", 8, 8, 3)
    add("head.classification_head.cls_logits", 9 * 2, 8, 3)
    add("head.regression_head.bbox_reg", 9 * 4, 8, 3)
    saved = {name: tensor(name, shape) for name, shape in shapes.items()}
    saved["backbone.body.conv1.weight"][0] = 0
    saved["backbone.body.bn1.running_var"][0] = 6e-45
    saved["backbone.body.bn1.running_mean"][0] = -0.1
    save_file(saved, path)
    return path


def test_a_torchvision_detector_of_ones_own_gets_torchvisions_usual_epsilon(tmp_path):
    model = open_published(write_retinanet(tmp_path / "mine.safetensors")).as_trained().load_model()
    stem = {k.rpartition("/")[2]: v for k, v in values_of(model.variables).items() if "stem" in k}
    dead = model.backbone._stem(tf.ones([1, 8, 8, 3]))[..., 0]
    expected = stem["bias"][0] - stem["mean"][0] * stem["scale"][0] / np.sqrt(1e-5)
    assert expected > 1
    np.testing.assert_allclose(dead, expected, rtol=1e-5)


def test_only_torchvisions_published_files_get_an_epsilon_of_zero(tmp_path, monkeypatch):
    path = write_retinanet(tmp_path / "renamed.safetensors")
    entry = catalogue.CATALOGUE["retinanet_r50"]._replace(checksum=catalogue.sha256(path)[:8])
    monkeypatch.setitem(catalogue.CATALOGUE, "retinanet_r50", entry)
    monkeypatch.setattr("hvd_detect.weights.pretrained.opening.check_once", lambda *_: None)
    assert open_published(path).config.model.resnet.norm_epsilon == 0


def test_an_epsilon_of_zero_is_refused_for_weights_with_a_dead_channel(tmp_path):
    weights = f"model.weights={write_retinanet(tmp_path / 'mine.safetensors')}"
    settings = "model.backbone_width=8", "model.norm=frozen", "model.resnet.norm_epsilon=0"
    with pytest.raises(InputError, match=r"backbone/stem .* model\.resnet\.norm_epsilon=1e-5"):
        load_first_weights(build_model(tiny_config(weights, *settings).model, 1), ["a"], [])
