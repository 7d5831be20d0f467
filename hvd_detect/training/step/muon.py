"""The update of Muon (Jordan et al., 2024): a kernel's momentum, with its singular values levelled.

A few directions dominate a kernel's gradient. Levelling lets the others learn just as fast.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import tensorflow as tf

# The published polynomial, which takes a singular value from 0.01 or more to between 0.7 and 1.2.
_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_ITERATIONS = 4
# Outputs are levelled in blocks of up to this many. A whole kernel would cost more than the step.
_BLOCK = 64
# The root mean square of AdamW's usual update (Liu et al., 2025), so that one rate suits both.
_SIZE = 0.2
# A sum of squares below this is rounding, and is not scaled up.
_EPSILON = 1e-16


def orthogonalised(momenta: Sequence[tf.Tensor], rates: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Turns each kernel's momentum, [..., outputs], into the step to subtract, of that shape."""
    blocks = list(map(_as_blocks, momenta))
    roots = _inverse_roots([tf.matmul(each, each, transpose_a=True) for each in blocks])
    steps = []
    for momentum, block, root, rate in zip(momenta, blocks, roots, rates, strict=True):
        size = _SIZE * math.sqrt(max(block.shape[1:]))
        levelled = tf.matmul(block, root * (rate * size))
        steps.append(tf.reshape(tf.transpose(levelled, [1, 0, 2]), momentum.shape))
    return steps


def _as_blocks(momentum: tf.Tensor) -> tf.Tensor:
    """Cuts a kernel's outputs into equal blocks: [..., outputs] -> [blocks, inputs, width]."""
    outputs = momentum.shape[-1]
    width = max(n for n in range(1, _BLOCK + 1) if outputs % n == 0)
    return tf.transpose(tf.reshape(momentum, [-1, outputs // width, width]), [1, 0, 2])


def _inverse_roots(grams: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Takes `_inverse_root` of each. Those of one width share its ops, to save a GPU launches."""
    by_width = defaultdict(list)
    for index, gram in enumerate(grams):
        by_width[gram.shape[-1]].append(index)
    roots: dict[int, tf.Tensor] = {}
    for indices in by_width.values():
        joined = _inverse_root(tf.concat([grams[index] for index in indices], 0))
        parts = tf.split(joined, [grams[index].shape[0] for index in indices])
        roots |= dict(zip(indices, parts, strict=True))
    return [roots[index] for index in range(len(grams))]


def _inverse_root(gram: tf.Tensor) -> tf.Tensor:
    """Approximates gram^(-1/2), by Newton-Schulz: [blocks, width, width].

    Iterating on the small Gram matrix, and not on the block, leaves only two large products.
    """
    identity = tf.eye(gram.shape[-1])
    trace = tf.reduce_sum(gram * identity, [1, 2], keepdims=True) + _EPSILON
    # The Frobenius norm, which no eigenvalue exceeds. Dividing first keeps its squares in range.
    norm = tf.sqrt(tf.reduce_sum(tf.square(gram / trace), [1, 2], keepdims=True))
    bound = trace * tf.maximum(norm, gram.shape[-1] ** -0.5)
    gram = gram / bound
    root = identity * tf.math.rsqrt(bound)
    a, b, c = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        factor = a * identity + b * gram + c * tf.matmul(gram, gram)
        gram = tf.matmul(factor, tf.matmul(gram, factor))
        root = tf.matmul(root, factor)
    return root
