"""The backbones from keras.applications against their originals, and Inception v2."""

import math
import zlib
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from hvd_detect.errors import InputError
from hvd_detect.models.backbones.keras_applications import APPLICATIONS
from hvd_detect.nn.scope import assign
from tests.models.make_references import picture
from tests.models.rebuilding import assert_close, backbone, imported_values

PREPROCESSING = {"vgg16": keras.applications.vgg16.preprocess_input}
# Channels at levels 2 to 5, as the papers give them.
CHANNELS = {
    "mobilenet_v1": [128, 256, 512, 1024],
    "mobilenet_v2": [24, 32, 96, 1280],
    "mobilenet_v3": [24, 40, 112, 960],
    "mobilenet_v3_small": [16, 24, 48, 576],
    "inception_v2": [192, 320, 576, 1024],
    "inception_v3": [192, 288, 768, 2048],
    "inception_resnet_v2": [192, 320, 1088, 1536],
    "nasnet_mobile": [44, 264, 528, 1056],
    "nasnet_large": [168, 1008, 2016, 4032],
    "vgg16": [256, 512, 512, 512],
    "efficientnet_v2_b0": [32, 48, 112, 1280],
    "efficientnet_v2_s": [48, 64, 160, 1280],
    "convnext_tiny": [96, 192, 384, 768],
}
LARGE = ("inception_v3", "inception_resnet_v2", "nasnet_large", "nasnet_mobile")
LARGE += ("efficientnet_v2_b0", "efficientnet_v2_s", "convnext_tiny", "resnet101_v2")
SCALE_THEIR_PIXELS = ("mobilenet_v3", "efficientnet_v2", "convnext")


def each_of(names):
    return [pytest.param(x, marks=[pytest.mark.lengthy] * (x in LARGE)) for x in names]


def original_with_lively_weights(name, top=False):
    """Its norms are fitted to an image, or a mistake in an early layer would fade away."""
    function, side = APPLICATIONS[name][:2]
    # Smaller by a multiple of 32, so that each map is odd or even as at the full size.
    # On fewer cells still, the norms of Inception v3 magnify rounding past the tolerance.
    side = side if top else (192 if name == "inception_v3" else 128) + side % 32
    options = {"input_shape": (side, side, 3), "include_top": top, "weights": None}
    original = getattr(keras.applications, function)(**options)
    random = np.random.default_rng(0)
    for weight in original.weights:
        if weight.name in ("beta", "bias", "gamma"):
            weight.assign(random.normal(weight.name == "gamma", 0.1, weight.shape))
        elif "layer_scale" in weight.path:
            weight.assign(random.normal(0.5, 0.1, weight.shape))
    for layer in original.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    images = tf.cast(tf.image.resize([picture(), picture()[::-1, :, ::-1]], (side, side)), tf.uint8)
    scale = (lambda x: x) if name.startswith(SCALE_THEIR_PIXELS) else (lambda x: x / 127.5 - 1)
    inputs = PREPROCESSING.get(name, scale)(images.numpy().astype(np.float32))
    # Norms that are fitted with whole blocks dropped would let the maps blow up without dropout.
    with mock.patch.object(keras.layers.Dropout, "call", lambda _, x, training=False: x):
        original(inputs, training=True)
    return original, images, inputs


@pytest.mark.parametrize("name", each_of(APPLICATIONS))
def test_features_are_those_of_the_keras_original(name, tmp_path, monkeypatch):
    original, images, inputs = original_with_lively_weights(name)
    if name in LARGE:
        # Keras takes seconds to build each of these, so this one stands for its download.
        weights = "imagenet"
        monkeypatch.setattr(keras.applications, APPLICATIONS[name].function, lambda **_: original)
    else:
        original.save_weights(weights := str(tmp_path / "saved.weights.h5"))
    ours, scope = backbone(name, "last_map", weights=weights)
    values = imported_values(scope)
    assert all(key.endswith("/scale") for key in scope.variables.keys() - values.keys())
    assign(scope.variables, values)
    expected = original(inputs)
    assert tf.norm(expected[0] - expected[1]) > 0.01 * tf.norm(expected[0])
    assert_close(ours(images)[5], expected)
    (tmp_path / "saved.weights.h5").unlink(missing_ok=True)


@pytest.mark.lengthy
def test_vggs_dense_layers_are_its_box_head(tmp_path):
    original, images, inputs = original_with_lively_weights("vgg16", top=True)
    original.save_weights(file := tmp_path / "saved.weights.h5")
    ours, scope = backbone("vgg16", "regions", weights=str(file))
    assign(scope.variables, imported_values(scope))
    regions = tf.nn.max_pool2d(ours(images, last_level=4)[4], 2, 2, "VALID")
    expected = keras.Model(original.input, original.get_layer("fc2").output)(inputs)
    assert_close(ours.last_stage(regions), expected)
    file.unlink()


@pytest.mark.parametrize("name", each_of(CHANNELS))
def test_every_backbone_keeps_the_contract_on_an_odd_size(name):
    ours, scope = backbone(name)
    features = ours(tf.constant(np.stack([picture()] * 2)))
    rounded = math.floor if name == "convnext_tiny" else math.ceil
    sides = {level: (rounded(75 / 2**level), rounded(106 / 2**level)) for level in range(2, 6)}
    assert list(ours.channels.values()) == CHANNELS[name]
    assert {n: x.shape for n, x in features.items()} == {
        n: (2, *sides[n], ours.channels[n]) for n in sides
    }
    assert ours.last_stage(tf.ones([3, 7, 7, ours.channels[4]])).shape == (3, ours.channels[5])
    trained = {key.split("/")[1] for key, each in scope.variables.items() if each.trainable}
    assert {"stage2", "stage3"} <= trained <= {"stage2", "stage3", "stage4"}


@pytest.mark.lengthy
def test_our_efficientnet_takes_a_value_for_each_variable_from_keras(monkeypatch):
    original = keras.applications.EfficientNetB0(include_top=False, weights=None)
    monkeypatch.setattr(keras.applications, "EfficientNetB0", lambda **_: original)
    _, scope = backbone("efficientnet_b0", weights="imagenet")
    values = imported_values(scope)
    shapes = {name: tuple(variable.shape) for name, variable in scope.variables.items()}
    assert {name: value.shape for name, value in values.items()} == shapes
    np.testing.assert_array_equal(
        values["backbone/stage4/stack6/block0/project/kernel"],
        original.get_layer("block7a_project_conv").kernel.numpy(),
    )


def test_inception_v2_has_slims_number_of_parameters():
    # Slim's own test counts these, for norms without a scale.
    variables = backbone("inception_v2")[1].variables
    sizes = [x.shape.num_elements() for key, x in variables.items() if not key.endswith("scale")]
    assert sum(sizes) == 10_173_112


def test_stored_names_do_not_follow_keras_automatic_ones():
    """If a Keras release changes these, stored checkpoints need a migration."""
    names = sorted(backbone("inception_v3")[1].variables)
    assert "backbone/stem/conv1/kernel" in names and "backbone/stage4/conv94/mean" in names
    assert zlib.crc32("\n".join(names).encode()) == 3350973726


def test_weights_that_keras_cannot_load_are_an_error(tmp_path):
    _, scope = backbone("mobilenet_v1", depth_multiplier=0.25)
    file = tmp_path / "wrong.weights.h5"
    with pytest.raises(InputError, match="neither imagenet nor a file"):
        imported_values(scope, weights=str(file))
    keras.Sequential([keras.Input([2]), keras.layers.Dense(1)]).save_weights(file)
    with pytest.raises(InputError, match=r"MobileNet\(include_top=False\)"):
        imported_values(scope, weights=str(file))
