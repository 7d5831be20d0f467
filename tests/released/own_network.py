"""The backbone of the released RetinaNet. That release padded its "valid" layers."""

import keras


def build():
    x = pixels = keras.Input((None, None, 3))
    maps = []
    for _ in range(5):
        x = keras.layers.Conv2D(8, 3, strides=2, padding="valid")(x)
        x = keras.layers.ReLU()(keras.layers.BatchNormalization()(x))
        maps.append(x)
    return keras.Model(pixels, maps[1:])
