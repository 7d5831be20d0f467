"""The blocks that EfficientNet, MobileDet and MobileNet EdgeTPU are made of."""

import tensorflow as tf

from hvd_detect.models.backbones.graph import GraphBuilder, Node
from hvd_detect.nn.dropout import Dropout
from hvd_detect.nn.layers import Layer
from hvd_detect.nn.norms import NormSpec


def divisible(channels: float) -> int:
    """The nearest multiple of 8 that loses less than a tenth."""
    nearest = max(8, int(channels + 4) // 8 * 8)
    return nearest + 8 * (nearest < 0.9 * channels)


class MobileBlocks(GraphBuilder):
    def __init__(self, norm: NormSpec, activation: Layer) -> None:
        super().__init__(norm)
        self.activation = activation

    def inverted(
        self,
        name: str,
        source: Node,
        width: int,
        window: tuple[int, int],
        expansion: int,
        squeezed: int = 0,
        fused: bool = False,
    ) -> Node:
        """An inverted bottleneck (Sandler et al., 2018) whose `window` is a size and a stride.

        A `fused` one expands by that window, and has no depthwise layer. `squeezed` is the
        width of a squeeze-and-excitation, if it has one.
        """
        x, inner = source, source.channels * expansion
        if expansion > 1:
            x = self.conv(
                f"{name}/expand", x, inner, *(window if fused else (1, 1)), self.activation
            )
        if not fused:
            x = self.conv(f"{name}/depthwise", x, 1, *window, self.activation, depthwise=True)
        if squeezed:
            y = self.apply(f"{name}/mean", lambda z: tf.reduce_mean(z, [1, 2], keepdims=True), x)
            y = self.conv(f"{name}/squeeze", y, squeezed, 1, 1, self.activation, norm=None)
            y = self.conv(f"{name}/excite", y, inner, 1, 1, tf.sigmoid, norm=None)
            x = self.apply(f"{name}/gate", tf.multiply, x, y)
        return self.conv(f"{name}/project", x, width)

    def residual(self, name: str, source: Node, branch: Node, drop_rate: float = 0.0) -> Node:
        """In training, an image skips the branch at `drop_rate`: stochastic depth."""
        dropout = Dropout(name, drop_rate, shared_axes=(1, 2, 3))
        return self.apply(name, lambda x, y: x + dropout(y), source, branch)
