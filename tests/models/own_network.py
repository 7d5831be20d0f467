"""Backbones as a user would write them."""

import keras


def build(dilation=1):
    x = pixels = keras.Input((None, None, 3))
    maps = []
    for width in (8, 8, 16, 16, 32):
        x = keras.layers.Conv2D(width, 3, strides=2, padding="same")(x)
        x = keras.layers.ReLU()(keras.layers.BatchNormalization()(x))
        maps.append(x)
    maps[-1] = x + keras.layers.Conv2D(32, 3, 1, "same", None, dilation, activation="silu")(x)
    return keras.Model(pixels, maps[1:])


def dilated():
    return build(dilation=2)


def around(block, stem=None):
    """The least network with four maps, which applies `block` to 4 channels at stride 4."""
    pixels = keras.Input((None, None, 3))
    x = stem(pixels) if stem else pixels
    maps = [block(keras.layers.Conv2D(4, 4, strides=4)(x))]
    for _ in range(3):
        maps.append(keras.layers.AveragePooling2D(2)(maps[-1]))
    return keras.Model(pixels, maps)


def small_convnext():
    """Keras's ConvNeXt with one narrow block in each stage, and stochastic depth."""
    network = keras.src.applications.convnext.ConvNeXt(
        [1] * 4, [8] * 4, 0.5, 0.5, include_top=False, input_shape=(None, None, 3)
    )
    return with_four_maps(network, convnext_ends(network))


def convnext_tiny():
    network = keras.applications.ConvNeXtTiny(include_top=False, weights=None)
    return with_four_maps(network, convnext_ends(network))


def efficientnet_v2_b0():
    network = keras.applications.EfficientNetV2B0(include_top=False, weights=None)
    names = "block2b_add", "block3b_add", "block5e_add"
    return with_four_maps(network, [network.get_layer(name).output for name in names])


def convnext_ends(network):
    blocks = [network.get_layer(f"{network.name}_downsampling_block_{n}") for n in range(3)]
    return [block._inbound_nodes[0].input_tensors[0] for block in blocks]


def with_four_maps(network, first_three):
    return keras.Model(network.input, [*first_three, network.output])
