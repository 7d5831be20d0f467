"""Two of TF-slim's networks, under its scopes: they make their weights as they first run."""

import numpy as np
import tensorflow as tf


class Network:
    def __init__(self, root, epsilon, has_scale):
        self.root, self.epsilon, self.has_scale = root, epsilon, has_scale
        self.weights, self.random = {}, np.random.default_rng(0)

    def draw(self, name, shape, mean=0.0, deviation=0.1):
        value = mean + deviation * self.random.standard_normal(shape, np.float32)
        return self.weights.setdefault(f"{self.root}/{name}", value.astype(np.float32))

    def conv(self, x, scope, window, width, stride=1, padding="SAME", relu=True, gain=1.5):
        shape = (*window, x.shape[-1], width)
        kernel = self.draw(f"{scope}/weights", shape, 0, (gain / np.prod(shape[:3])) ** 0.5)
        beta, mean = (self.draw(f"{scope}/BatchNorm/{x}", width) for x in ("beta", "moving_mean"))
        variance = self.draw(f"{scope}/BatchNorm/moving_variance", width, 1)
        gamma = self.draw(f"{scope}/BatchNorm/gamma", width, 1) if self.has_scale else None
        x = tf.nn.conv2d(x, kernel, stride, padding)
        x = tf.nn.batch_normalization(x, mean, variance, beta, gamma, self.epsilon)
        return tf.nn.relu(x) if relu else x

    def save(self, prefix):
        names, values = zip(*self.weights.items(), strict=True)
        tf.raw_ops.SaveV2(
            prefix=str(prefix),
            tensor_names=names,
            shape_and_slices=[""] * len(names),
            tensors=values,
        )
        return str(prefix)


def _five(width, second="0a_1x1:48 0b_5x5:64"):
    return ["0a_1x1:64", second, "0a_1x1:64 0b_3x3:96 0c_3x3:96", f"avg 0b_1x1:{width}"]


def _six(n):
    long = f"0a_1x1:{n} 0b_7x1:{n} 0c_1x7:{n} 0d_7x1:{n} 0e_1x7:192"
    return ["0a_1x1:192", f"0a_1x1:{n} 0b_1x7:{n} 0c_7x1:192", long, "avg 0b_1x1:192"]


def _seven(letter):
    third = "0a_1x1:448 0b_3x3:384 0c_1x3:384+0d_3x1:384"
    return ["0a_1x1:320", f"0a_1x1:384 0b_1x3:384+0{letter}_3x1:384", third, "avg 0b_1x1:192"]


# Each branch's layers, as name:width. Those named 1a have a stride, and a 3x3 window.
INCEPTION_V3 = {
    "5b": _five(32),
    "5c": _five(64, "0b_1x1:48 1_0c_5x5:64"),
    "5d": _five(64),
    "6a": ["1a_1x1:384", "0a_1x1:64 0b_3x3:96 1a_1x1:96", "max"],
    **{"6b": _six(128), "6c": _six(160), "6d": _six(160), "6e": _six(192)},
    "7a": ["0a_1x1:192 1a_3x3:320", "0a_1x1:192 0b_1x7:192 0c_7x1:192 1a_3x3:192", "max"],
    **{"7b": _seven("b"), "7c": _seven("c")},
}


def inception_v3(pixels):
    """The network, and its last map."""
    net, x = Network("InceptionV3", 1e-3, has_scale=False), pixels / 127.5 - 1
    x = net.conv(x, "Conv2d_1a_3x3", (3, 3), 32, 2, "VALID")
    x = net.conv(net.conv(x, "Conv2d_2a_3x3", (3, 3), 32, 1, "VALID"), "Conv2d_2b_3x3", (3, 3), 64)
    x = net.conv(tf.nn.max_pool2d(x, 3, 2, "VALID"), "Conv2d_3b_1x1", (1, 1), 80)
    x = tf.nn.max_pool2d(net.conv(x, "Conv2d_4a_3x3", (3, 3), 192, 1, "VALID"), 3, 2, "VALID")

    def layer(x, scope, word):
        if word in ("avg", "max"):
            pool = tf.nn.avg_pool2d if word == "avg" else tf.nn.max_pool2d
            return pool(x, 3, *((1, "SAME") if word == "avg" else (2, "VALID")))
        name, width = word.split(":")
        scope += ("Conv_" if name.startswith("1_") else "Conv2d_") + name
        if name.startswith("1a"):
            return net.conv(x, scope, (3, 3), int(width), 2, "VALID")
        return net.conv(x, scope, (int(name[-3]), int(name[-1])), int(width))

    for block, branches in INCEPTION_V3.items():
        ends = []
        for number, branch in enumerate(branches):
            y, scope = x, f"Mixed_{block}/Branch_{number}/"
            for words in branch.split():
                y = tf.concat([layer(y, scope, word) for word in words.split("+")], 3)
            ends.append(y)
        x = tf.concat(ends, 3)
    net.conv(x, "AuxLogits/Conv2d_1b_1x1", (1, 1), 128)
    net.draw("Logits/Conv2d_1c_1x1/weights", (1, 1, 2048, 1001))
    net.draw("Logits/Conv2d_1c_1x1/biases", 1001)
    return net, x


def resnet_v1_50(pixels, root="resnet_v1_50"):
    """Its strides are on each block's last unit."""
    net = Network(root, 1e-5, has_scale=True)
    x = tf.pad(pixels - [123.68, 116.779, 103.939], [[0, 0], [3, 3], [3, 3], [0, 0]])
    x = tf.nn.max_pool2d(net.conv(x, "conv1", (7, 7), 64, 2, "VALID", gain=1e-3), 3, 2, "SAME")
    for block, units in enumerate((3, 4, 6, 3), 1):
        for unit in range(1, units + 1):
            scope, width = f"block{block}/unit_{unit}/bottleneck_v1/", 32 << block
            stride = 2 if unit == units and block < 4 else 1
            y = tf.pad(
                net.conv(x, scope + "conv1", (1, 1), width), [[0, 0], [1, 1], [1, 1], [0, 0]]
            )
            y = net.conv(y, scope + "conv2", (3, 3), width, stride, "VALID")
            y = net.conv(y, scope + "conv3", (1, 1), 4 * width, relu=False, gain=0.2)
            if unit == 1:
                x = net.conv(x, scope + "shortcut", (1, 1), 4 * width, relu=False)
            x = tf.nn.relu(y + x[:, ::stride, ::stride])
    return net, x
