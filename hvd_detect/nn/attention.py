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
_HIDDEN = -1e9  # is added to the logit of a key that a query must not see
_LARGEST_FLOAT16 = 65504.0


def attention_mask(is_seen: tf.Tensor) -> tf.Tensor:
    """Makes the `mask` that `Attention` takes.

    is_seen: bool [images, queries or 1, keys] -> float32 [images, 1, queries or 1, keys]
    """
    return tf.where(is_seen, 0.0, _HIDDEN)[:, None]


def wavelengths(count: int) -> np.ndarray:
    """The wavelengths of a sine position encoding over 2 pi: [count], from 1 to near 10,000."""
    return 10000 ** (np.arange(count, dtype=np.float32) / count)


class Attention:
    """Multi-head attention (Vaswani et al., 2017)."""

    def __init__(self, scope: Scope, width: int, heads: int) -> None:
        self._heads = heads
        self._query = Dense(scope.child("query"), (width, width), LINEAR)
        self._value = Dense(scope.child("value"), (width, width), LINEAR)
        self._output = Dense(scope.child("output"), (width, width), LINEAR)
        # The softmax would cancel a bias here, so all of its gradient would be rounding.
        self._key = Dense(scope.child("key"), (width, width), LINEAR, initial_bias=None)

    def __call__(
        self, queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, mask: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Mixes the values for each query, into [images, queries, width].

        queries: [images, queries, width]; keys, values: [images, keys, width];
        mask: from `attention_mask`.
        """
        scale = (queries.shape[-1] // self._heads) ** -0.5
        queries_by_head = self._split_heads(self._query(queries) * scale)
        keys_by_head = self._split_heads(self._key(keys))
        logits = tf.matmul(queries_by_head, keys_by_head, transpose_b=True)
        # Only a mask needs float32, for its range. On a CPU, widening the logits is slow.
        if mask is not None:
            logits = tf.cast(logits, tf.float32) + mask
        weights = tf.cast(tf.nn.softmax(logits), values.dtype)
        mixed_by_head = tf.matmul(weights, self._split_heads(self._value(values)))
        mixed = reshaped(tf.transpose(mixed_by_head, [0, 2, 1, 3]), queries.shape[1:])
        return self._output(mixed)

    def _split_heads(self, x: tf.Tensor) -> tf.Tensor:
        """[images, tokens, width] -> [images, heads, tokens, width / heads]"""
        return tf.transpose(reshaped(x, [x.shape[1], self._heads, -1]), [0, 2, 1, 3])


class Mlp:
    """Dense layers with an activation between them: [..., widths[0]] -> [..., widths[-1]]

    `last` initialises the last layer's kernel.
    """

    def __init__(
        self,
        scope: Scope,
        widths: tuple[int, ...],
        activation: Layer = tf.nn.relu,
        last: Initializer = LINEAR,
    ) -> None:
        self._activation = activation
        self._layers = []
        depth = len(widths) - 1
        for number, units in enumerate(pairwise(widths), 1):
            initial = last if number == depth else LINEAR
            self._layers.append(Dense(scope.child(f"dense{number}"), units, initial))

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        for layer in self._layers[:-1]:
            x = self._activation(layer(x))
        return self._layers[-1](x)


class AddAndNorm:
    """A residual connection: adds a branch to its input through dropout, and normalises the sum."""

    def __init__(
        self, scope: Scope, width: int, dropout: float = 0.0, clamps: bool = False
    ) -> None:
        """With `clamps`, the sum is clipped to the range of float16."""
        self._norm = LayerNorm(scope, width)
        self._dropout = Dropout(scope.prefix, dropout)
        self._clamps = clamps

    def __call__(self, x: tf.Tensor, branch: tf.Tensor) -> tf.Tensor:
        joined = x + self._dropout(branch)
        if self._clamps:
            joined = tf.clip_by_value(joined, -_LARGEST_FLOAT16, _LARGEST_FLOAT16)
        return self._norm(joined)


class TransformerLayer:
    """Self-attention and an MLP, each with a residual connection and a norm after it.

    The halves are called separately, so that a decoder can put its cross-attention between them.
    """

    def __init__(
        self,
        scope: Scope,
        widths: tuple[int, int],
        heads: int,
        activation: Layer = tf.nn.relu,
        dropout: float = 0.0,
        clamps: bool = False,
    ) -> None:
        """`widths` are those of the tokens and of the MLP's hidden layer.

        With `clamps`, the residual sum after the MLP is clipped to the range of float16.
        """
        width, hidden_width = widths
        self._attention = Attention(scope.child("attention"), width, heads)
        self._attention_norm = AddAndNorm(scope.child("attention_norm"), width, dropout)
        self._mlp = Mlp(scope.child("mlp"), (width, hidden_width, width), activation)
        self._mlp_norm = AddAndNorm(scope.child("mlp_norm"), width, dropout, clamps)

    def attend(self, x: tf.Tensor, positions: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        """Applies self-attention to x: [images, tokens, width].

        The position encoding, `positions`, is added to the queries and the keys but not the values.
        """
        with_positions = x + positions
        return self._attention_norm(x, self._attention(with_positions, with_positions, x, mask))

    def feed_forward(self, x: tf.Tensor) -> tf.Tensor:
        """Applies the MLP to x: [images, tokens, width]."""
        return self._mlp_norm(x, self._mlp(x))
