"""The parts of a transformer, on tokens: [images, tokens, width]."""

from itertools import pairwise

import numpy as np
import tensorflow as tf

from hvd_detect.geometry.shapes import reshaped
from hvd_detect.nn.dropout import Dropout
from hvd_detect.nn.layers import Dense, Layer
from hvd_detect.nn.norms import LayerNorm
from hvd_detect.nn.scope import Initializer, Scope, by_fan_in

LINEAR = by_fan_in(1)
_HIDDEN = -1e9  # added to a logit
_LARGEST_FLOAT16 = 65504.0


def attention_mask(is_seen: tf.Tensor) -> tf.Tensor:
    """is_seen: [images, queries or 1, keys] -> the `mask` that `Attention` takes."""
    return tf.where(is_seen, 0.0, _HIDDEN)[:, None]


def wavelengths(count: int) -> np.ndarray:
    """Those of a sine position code, over 2 pi: from 1 towards 10,000."""
    return 10000 ** (np.arange(count, dtype=np.float32) / count)


class Attention:
    """Multi-head attention (Vaswani et al., 2017)."""

    def __init__(self, scope: Scope, width: int, heads: int) -> None:
        self._heads = heads
        self._query, self._value, self._output = (
            Dense(scope.child(name), (width, width), LINEAR)
            for name in ("query", "value", "output")
        )
        # The softmax would cancel a bias here, so all of its gradient would be rounding.
        self._key = Dense(scope.child("key"), (width, width), LINEAR, initial_bias=None)

    def __call__(
        self, queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, mask: tf.Tensor | None = None
    ) -> tf.Tensor:
        scale = (queries.shape[-1] // self._heads) ** -0.5
        queries_by_head = self._by_head(self._query(queries) * scale)
        logits = tf.matmul(queries_by_head, self._by_head(self._key(keys)), transpose_b=True)
        logits = tf.cast(logits, tf.float32)
        shares = tf.cast(tf.nn.softmax(logits if mask is None else logits + mask), values.dtype)
        mixed = tf.matmul(shares, self._by_head(self._value(values)))
        return self._output(reshaped(tf.transpose(mixed, [0, 2, 1, 3]), queries.shape[1:]))

    def _by_head(self, x: tf.Tensor) -> tf.Tensor:
        return tf.transpose(reshaped(x, [x.shape[1], self._heads, -1]), [0, 2, 1, 3])


class Mlp:
    """Dense layers through these widths, with an activation between them."""

    def __init__(
        self,
        scope: Scope,
        widths: tuple[int, ...],
        activation: Layer = tf.nn.relu,
        last: Initializer = LINEAR,
    ) -> None:
        self._activation, count = activation, len(widths) - 1
        self._layers = [
            Dense(scope.child(f"dense{n}"), units, last if n == count else LINEAR)
            for n, units in enumerate(pairwise(widths), 1)
        ]

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        for layer in self._layers[:-1]:
            x = self._activation(layer(x))
        return self._layers[-1](x)


class AddAndNorm:
    """Joins a branch to its input, through dropout, and normalises the sum."""

    def __init__(
        self, scope: Scope, width: int, dropout: float = 0.0, clamps: bool = False
    ) -> None:
        """With `clamps`, a sum beyond float16's range counts as the end of that range."""
        self._norm = LayerNorm(scope, width)
        self._dropout = Dropout(scope.prefix, dropout)
        self._clamps = clamps

    def __call__(self, x: tf.Tensor, branch: tf.Tensor) -> tf.Tensor:
        joined = x + self._dropout(branch)
        if self._clamps:
            joined = tf.clip_by_value(joined, -_LARGEST_FLOAT16, _LARGEST_FLOAT16)
        return self._norm(joined)


class TransformerLayer:
    """Self-attention and an MLP, each normalised after its sum. A decoder works between the two."""

    def __init__(
        self,
        scope: Scope,
        widths: tuple[int, int],
        heads: int,
        activation: Layer = tf.nn.relu,
        dropout: float = 0.0,
        clamps: bool = False,
    ) -> None:
        """`widths` are those of the tokens and of the MLP. `clamps` is for the MLP's sum."""
        width = widths[0]
        self._attention = Attention(scope.child("attention"), width, heads)
        self._attention_norm = AddAndNorm(scope.child("attention_norm"), width, dropout)
        self._mlp = Mlp(scope.child("mlp"), (*widths, width), activation)
        self._mlp_norm = AddAndNorm(scope.child("mlp_norm"), width, dropout, clamps)

    def attend(self, x: tf.Tensor, positions: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        """The position code joins the queries and the keys, but not the values."""
        placed = x + positions
        return self._attention_norm(x, self._attention(placed, placed, x, mask))

    def feed_forward(self, x: tf.Tensor) -> tf.Tensor:
        return self._mlp_norm(x, self._mlp(x))
