"""A user's Keras backbone is rebuilt exactly, or refused."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import event, given, settings
from hypothesis import strategies as st
from keras import layers, ops

from hvd_detect.config import extensions
from hvd_detect.config.model_schema import PyramidConfig
from hvd_detect.errors import InputError
from hvd_detect.models.necks.pyramid import Pyramid
from hvd_detect.nn.context import ForwardContext
from hvd_detect.nn.scope import Scope, assign
from tests.models import own_network
from tests.models.make_references import picture
from tests.models.own_network import around
from tests.models.rebuilding import assert_close, backbone, imported_values

IMAGES = np.stack([picture(), picture()[::-1, :, ::-1]])


class Conv2D(layers.Conv2D):
    def call(self, x):
        return 2 * super().call(x)


class Doubling(keras.Sequential):
    def call(self, x):
        return 2 * super().call(x)


def relu(x):
    return x * x


def squeeze_excite(x):
    vector = layers.BatchNormalization()(layers.Dense(2)(layers.GlobalAveragePooling2D()(x)))
    vector = layers.Dense(4, "sigmoid")(layers.Dropout(0.5)(vector))
    return x * layers.Reshape((1, 1, 4))(vector)


def nested(x):
    def part():
        inner = keras.Input((None, None, 4))
        y = keras.Sequential([layers.Conv2D(4, 1, name="same_name"), layers.ReLU(6)])(inner)
        return keras.Model(inner, [y, y + inner])

    return layers.Subtract()(part()(part()(x)[1]))


def with_frozen_bias(x):
    y = (layer := layers.Conv2D(4, 1))(x)
    layer.bias.trainable = False
    return y


def enliven(original):
    random = np.random.default_rng(0)
    for weight in (x for x in original.weights if len(x.shape) == 1):
        weight.assign_add(random.uniform(-0.2, 0.2, weight.shape))
    return original


def assert_same_maps(ours, original, raw=False, images=IMAGES):
    pixels = images.astype(np.float32)
    expected = original(pixels if raw else pixels / 127.5 - 1)
    for pair in zip(ours(images).values(), expected, strict=True):
        assert_close(*pair, tolerance=5e-5)


def rebuilt(original, use="maps", **options):
    """Our backbone with the weights of `original`, which stands in for a file of them."""
    enliven(original).load_weights = lambda _: None
    ours, scope = backbone(lambda: original, use, weights=__file__, **options)
    assign(scope.variables, imported_values(scope))
    return ours


@pytest.mark.parametrize(
    "name",
    [
        "build",
        "small_convnext",
        pytest.param("efficientnet_v2_b0", marks=pytest.mark.lengthy),
        pytest.param("convnext_tiny", marks=pytest.mark.lengthy),
    ],
)
def test_a_network_with_its_weights_file_gives_its_own_maps(name, tmp_path):
    original = enliven(getattr(own_network, name)())
    original.save_weights(file := tmp_path / "own.weights.h5")
    ours, scope = backbone(f"tests.models.own_network:{name}", weights=str(file))
    values = imported_values(scope)
    assert values.keys() == scope.variables.keys()
    assign(scope.variables, values)
    assert_same_maps(ours, original, raw=name != "build")


EXACT = {
    "constants": lambda x: (1 - x * 0.5) / 3 + 2,
    "activations as operations": lambda x: ops.gelu(x) + ops.silu(x) + keras.activations.relu(x),
    "exact gelu": lambda x: keras.activations.gelu(x) + layers.Dense(4, "gelu")(x),
    "approximate gelu": lambda x: layers.Activation(ops.gelu)(x),
    "bare batch norm": lambda x: layers.BatchNormalization(center=False, scale=False)(
        layers.Conv2D(4, 1)(x)
    ),
    "bare layer norm": lambda x: layers.LayerNormalization(center=False, scale=False)(x),
    "a group for each channel": lambda x: layers.Conv2D(8, 3, padding="same", groups=4)(x),
    "depth multiplier": lambda x: layers.DepthwiseConv2D(3, 1, "same", depth_multiplier=2)(x),
    "explicit padding": lambda x: layers.MaxPooling2D(3, 1)(layers.ZeroPadding2D(1)(x)),
    "rescaling within": lambda x: layers.Rescaling([1, 2, 3, 4], 0.5)(x),
    "squeeze and excite": squeeze_excite,
    "nested models": nested,
}


@pytest.mark.parametrize("case", EXACT)
def test_a_supported_block_gives_what_keras_gives(case):
    original = around(EXACT[case])
    assert_same_maps(rebuilt(original), original)


REFUSED = {
    "dilation_rate": lambda x: layers.Conv2D(4, 3, padding="same", dilation_rate=2)(x),
    "one stride": lambda x: layers.Conv2D(4, 1, strides=(1, 2))(x),
    "groups=2": lambda x: layers.Conv2D(4, 1, groups=2)(x),
    "data_format": lambda x: layers.MaxPooling2D(1, data_format="channels_first")(x),
    "axis=0": lambda x: ops.concatenate([x, x]),
    "negative_slope": lambda x: keras.activations.relu(x, negative_slope=0.1),
    "activation=.*backbones.relu": lambda x: layers.Activation(relu)(x),
    "kernel_regularizer": lambda x: layers.Conv2D(4, 1, kernel_regularizer="l2")(x),
    "activity_regularizer": lambda x: layers.Dense(4, activity_regularizer="l2")(x),
    "kernel_constraint": lambda x: layers.Conv2D(4, 1, kernel_constraint="non_neg")(x),
    "lora_rank": lambda x: layers.Dense(4, lora_rank=2)(x),
    "freezes its bias": with_frozen_bias,
    "dtype=mixed_float16": lambda x: layers.ReLU(dtype="mixed_float16")(x),
    "training=True": lambda x: keras.Sequential([layers.Dropout(0.5)])(x, training=True),
    "training=False": lambda x: layers.BatchNormalization()(x, training=False),
    "noise_shape": lambda x: layers.Dropout(0.5, noise_shape=(1, 1, 1, 4))(x),
    "not one number": lambda x: x * np.arange(4, dtype=np.float32),
    "test_own_backbones.Conv2D": lambda x: Conv2D(4, 1)(x),
    "test_own_backbones.Doubling": lambda x: Doubling([layers.ReLU()])(x),
    "is a Lambda": lambda x: layers.Lambda(lambda y: y)(x),
    "statistics from data": lambda x: layers.Normalization()(x),
    "reshapes": lambda x: layers.Reshape((8, 8, 4))(x),
    "more than once": lambda x: (layer := layers.Conv2D(4, 1))(layer(x)),
    "widens a map": lambda x: layers.ZeroPadding2D(1)(x),
    "after a padding": lambda x: layers.Conv2D(4, 3)(layers.ZeroPadding2D(((2, 0), (1, 1)))(x)),
    'padding="same", or set model.backbone_padding=same': lambda x: layers.Conv2D(4, 3)(x),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_rebuilt_exactly_is_refused_by_name(message):
    with pytest.raises(InputError, match=rf"the layer \w+ of .*{message}"):
        backbone(lambda: around(REFUSED[message]))


def test_a_function_that_is_absent_or_gives_no_four_maps_is_refused():
    with pytest.raises(InputError, match="cannot be imported"):
        backbone("tests.models.own_network:absent")
    with pytest.raises(InputError, match="four outputs"):
        backbone(lambda: None)


def test_a_last_stage_that_reads_earlier_maps_is_no_box_head():
    def build():
        network = around(layers.ReLU())
        last = network.outputs[3] + layers.MaxPooling2D(4)(network.outputs[1])
        return keras.Model(network.input, [*network.outputs[:3], last])

    backbone(build)
    with pytest.raises(InputError, match="a box head does not have"):
        backbone(build, "regions")


def test_a_layer_that_drops_its_border_is_kept_in_a_classifier_and_padded_on_request():
    original = around(layers.Conv2D(4, 3))
    assert_same_maps(rebuilt(original, "last_map"), original)
    padded = rebuilt(original, backbone_padding="same")(IMAGES)
    assert [x.shape[1] for x in padded.values()] == [19, 10, 5, 3]
    with pytest.raises(InputError, match=r"too small .* gets 1x1 cells, and needs 2x2"):
        rebuilt(original, "last_map")(IMAGES[:, :32, :32])


def test_a_network_that_begins_by_rescaling_gets_raw_pixels():
    original = around(layers.ReLU(), stem=layers.Rescaling(1 / 255))
    assert_same_maps(rebuilt(original), original, raw=True)


def test_a_pyramid_fits_maps_whose_odd_sides_were_halved_downwards():
    ours, _ = backbone(lambda: around(layers.ReLU()))
    pyramid = Pyramid(Scope(), ours.channels, PyramidConfig(channels=8, min_level=3, max_level=6))
    maps = pyramid(ours(IMAGES[:, :48, :80]))
    assert [x.shape[1:3] for x in maps.values()] == [(6, 10), (3, 5), (1, 2), (1, 1)]


def test_only_what_learns_in_keras_is_trained():
    def build():
        frozen = keras.Sequential([layers.Conv2D(4, 1, name="frozen")], trainable=False)
        return around(lambda x: layers.BatchNormalization(scale=False, name="norm")(frozen(x)))

    def trained(padding):
        scope = backbone(build, norm="group", frozen_stages=0, backbone_padding=padding)[1]
        return {key.split("/", 2)[2] for key, x in scope.variables.items() if x.trainable}

    stem = {"conv1/kernel", "conv1/bias"}
    assert trained("exact") == stem | {"norm/bias"}
    assert trained("same") == stem | {"frozen/kernel", "frozen/bias", "frozen/scale"}


def test_a_name_that_is_given_to_another_function_means_that_function():
    functions = [lambda width=width: around(layers.Dense(width)) for width in (3, 5)]
    assert len({extensions.register(each, set()) for each in functions}) == 1
    assert [backbone(each)[0].channels[2] for each in functions] == [3, 5]


def in_training(function, x, seeds):
    with ForwardContext(tf.convert_to_tensor(seeds, tf.int64)).active():
        return function(x)


@pytest.mark.parametrize("noise_shape", [None, (None, 1, 1, None), (None, 1, 1, 1)])
def test_dropout_is_the_same_for_an_image_in_any_batch(noise_shape):
    def dropouts(x):
        return layers.Concatenate()([layers.Dropout(0.25, noise_shape)(x) for _ in range(2)])

    ours, _ = backbone(lambda: around(dropouts))
    images = np.repeat(IMAGES[:1, :32, :32], 64, 0)
    factors = (in_training(ours, images, range(64))[2] / ours(images)[2]).numpy()
    assert np.unique(factors.round(3)).tolist() == pytest.approx([0, 4 / 3], abs=1e-3)
    assert factors.mean() == pytest.approx(1, abs=0.15)
    kept = factors > 0
    assert (kept[..., :4] != kept[..., 4:]).any()
    assert (kept == kept[:, :1, :1]).all() == (noise_shape is not None)
    np.testing.assert_array_equal(in_training(ours, images[:2], [9, 5])[2] != 0, kept[[9, 5]])


def test_dropout_that_is_called_with_training_false_drops_nothing():
    ours, _ = backbone(lambda: around(lambda x: layers.Dropout(0.5)(x, training=False)))
    assert_close(in_training(ours, IMAGES, [0, 1])[2], ours(IMAGES)[2])


def test_each_region_has_its_own_stochastic_depth_under_xla_too():
    ours, _ = backbone(own_network.small_convnext, "regions")
    regions = tf.tile(tf.random.stateless_normal([1, 4, 4, 8], [0, 0]), [16, 1, 1, 1])
    together = in_training(ours.last_stage, regions, [3, 4])
    assert len(np.unique(together[8:, 0].numpy().round(4))) == 2
    compiled = tf.function(in_training, jit_compile=True, autograph=False)
    assert_close(compiled(ours.last_stage, regions[:8], tf.constant([4], tf.int64)), together[8:])


def test_convnext_in_bfloat16_is_close_to_float32():
    exact, rounded = (
        backbone(own_network.small_convnext, dtype=dtype)[0](IMAGES)[3]
        for dtype in ("float32", "bfloat16")
    )
    assert rounded.dtype == tf.bfloat16
    assert_close(rounded, exact, tolerance=0.05)


@st.composite
def downsamplers(draw):
    """A block that halves a map, in one of many ways."""
    size = draw(st.tuples(*[st.sampled_from([2, 3, 1])] * 2))
    padding = draw(st.sampled_from(["same", "valid"]))
    zeros = draw(st.sampled_from([None, None, 1, ((0, 1), (0, 1))])) if padding == "valid" else None
    kind = draw(st.sampled_from(["Conv", "SeparableConv", "DepthwiseConv", "Max", "Average"]))
    norm = draw(st.sampled_from([None, layers.BatchNormalization, layers.LayerNormalization]))
    affine = {"center": draw(st.booleans()), "scale": draw(st.booleans())}
    activation = draw(st.sampled_from(["linear", "relu", "gelu", "silu", "hard_sigmoid"]))
    window = getattr(layers, f"{kind}2D" if "Conv" in kind else f"{kind}Pooling2D")
    filters = [4] if kind in ("Conv", "SeparableConv") else []

    def block(x):
        x = window(*filters, size, 2, padding)(layers.ZeroPadding2D(zeros)(x) if zeros else x)
        return layers.Activation(activation)(norm(**affine)(x) if norm else x)

    return block


@settings(max_examples=30)
@given(downsamplers(), downsamplers(), st.sampled_from(["maps", "last_map"]), st.integers(48, 75))
def test_a_generated_network_equals_keras_or_is_refused(first, second, use, side):
    pixels = keras.Input((None, None, 3))
    maps = [layers.Conv2D(4, 4, 4)(pixels)]
    for block in (first, second, layers.MaxPooling2D(2)):
        maps.append(block(maps[-1]))
    original = keras.Model(pixels, maps)
    try:
        ours = rebuilt(original, use)
    except InputError as error:
        event("refused")
        assert use == "maps" and "shifts a detector's maps" in str(error)
        return
    assert_same_maps(ours, original, images=IMAGES[:, :side])
    if use == "maps":
        assert [x.shape[1] for x in ours(IMAGES[:, :64, :64]).values()] == [16, 8, 4, 2]
