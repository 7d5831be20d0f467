"""Packs the gradients into a few flat tensors, the buckets, which the all-reduce sums in turn.

Which gradient lies where follows from the model alone. So the order of every sum is fixed, however
the ranks' timing varies.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hvd_detect.nn.scope import VariableStore
from hvd_detect.system.tf_internals import is_compiling

# Where buckets end, as fractions of the bytes. The first is small so that the network starts
# early, and the last because nothing hides it.
_CUTS = (0.2, 0.6, 0.92)
# TensorFlow slices a tensor without a copy, at multiples of this many values.
_ALIGNMENT = 16
# In float16, a gradient's recent norm is scaled to this. It can then grow 256-fold from one step to
# the next without overflow, and values down to 2^-32 of it do not vanish.
_SCALED_NORM = 2.0**8
_NORM_DECAY = 0.9
_BLOCK = 4096  # values
# A gradient that has been next to nothing may wake up. It is scaled as if it had this fraction of
# the largest norm.
_LEAST_NORM = 2.0**-10


class Bucket(NamedTuple):
    values: tf.Tensor  # flat
    norms: tf.Tensor  # of each gradient in it, in float32; empty unless the values are float16


class Buckets:
    def __init__(
        self, store: VariableStore, ranks: int, precision: str, overlap: bool = True
    ) -> None:
        """Without overlap there is one bucket. One rank sends nothing, so it has one in float32."""
        weights = {name: each for name, each in store.variables.items() if each.trainable}
        self._shapes = [weight.shape for weight in weights.values()]
        self._sizes = [shape.num_elements() for shape in self._shapes]
        # A neck's or a head's convolution goes over large maps, and so takes long for its bytes.
        slow = [
            weight.shape.rank == 4 and not store.roles[name].in_backbone
            for name, weight in weights.items()
        ]
        cuts = _CUTS if overlap and ranks > 1 else ()
        # For each bucket, the indices of its gradients.
        self.members = divide(self._sizes, slow, cuts)
        self.is_float16 = precision == "float16" and ranks > 1
        # Each rank takes the norm of each gradient, and the all-reduce sums those norms. No value
        # inside the all-reduce can exceed that sum. This is its slowly falling maximum: [weights].
        self._recent_norms = tf.Variable(tf.zeros(len(weights)), trainable=False)

    @property
    def bytes(self) -> int:
        return sum(self._sizes) * (2 if self.is_float16 else 4)

    def pack(self, gradients: Sequence[tf.Tensor]) -> list[Bucket]:
        flat = [tf.reshape(gradient, [-1]) for gradient in gradients]
        sent = flat
        if self.is_float16:
            scaled = zip(flat, tf.unstack(self._scales()), strict=True)
            sent = [tf.cast(gradient * scale, tf.float16) for gradient, scale in scaled]
        buckets = []
        for members in self.members:
            values = tf.concat([sent[index] for index in members], 0)
            norms = _norms([flat[index] for index in members]) if self.is_float16 else tf.zeros(0)
            buckets.append(Bucket(values, norms))
        return buckets

    def unpack(self, sums: Sequence[tf.Tensor], norms: tf.Tensor) -> list[tf.Tensor]:
        """Returns the gradients, from the sums of the buckets' values and of their joined norms.

        Those norms decide the next step's scales.
        """
        flat = {}
        for values, members in zip(sums, self.members, strict=True):
            starts = np.cumsum([0, *(self._sizes[i] for i in members)]).tolist()
            for index, start in zip(members, starts, strict=False):
                flat[index] = tf.slice(values, [start], [self._sizes[index]])
        if self.is_float16:
            factors = tf.unstack(1 / self._scales())
            flat = {i: tf.cast(each, tf.float32) * factors[i] for i, each in flat.items()}
            # The norms arrive in the buckets' order, and are kept in the weights' order.
            to_weight_order = np.argsort(np.concatenate(self.members))
            norms = tf.gather(norms, to_weight_order)
            recent = tf.maximum(norms, _NORM_DECAY * self._recent_norms)
            self._recent_norms.assign(
                tf.where(tf.math.is_finite(norms), recent, self._recent_norms)
            )
        return [tf.reshape(flat[index], shape) for index, shape in enumerate(self._shapes)]

    def _scales(self) -> tf.Tensor:
        """Returns the factor by which each gradient is scaled into float16's range.

        They are powers of two, which round nothing. So a resumed run needs no record of them.
        """
        recent = self._recent_norms.read_value()
        largest = tf.reduce_max(recent)
        norms = tf.where(recent > 0, tf.maximum(recent, _LEAST_NORM * largest), largest)
        wanted = tf.where(norms > 0, _SCALED_NORM / tf.maximum(norms, 1e-30), 1.0)
        # Only the exponent's bits stay. A logarithm might round differently on unlike devices.
        exponent = tf.bitwise.bitwise_and(tf.bitcast(wanted, tf.uint32), 0x7F800000)
        return tf.bitcast(exponent, tf.float32)


def _norms(gradients: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns the norm of each flat gradient."""
    if not is_compiling():
        return tf.sqrt(2 * tf.stack(list(map(tf.nn.l2_loss, gradients))))
    # XLA would launch a kernel or two for each. Joined in whole blocks, they share a few.
    padded = [tf.pad(each, [(0, -each.shape[0] % _BLOCK)]) for each in gradients]
    squares = tf.reduce_sum(tf.square(tf.reshape(tf.concat(padded, 0), [-1, _BLOCK])), 1)
    owners = np.repeat(range(len(padded)), [each.shape[0] // _BLOCK for each in padded])
    return tf.sqrt(tf.math.unsorted_segment_sum(squares, owners, len(padded)))


def divide(sizes: Sequence[int], slow: Sequence[bool], cuts: Sequence[float]) -> list[list[int]]:
    """Returns the indices in each bucket. The last weights come first, as in the backward pass.

    No other gradient depends on a kernel's, so it can be computed late. The `slow` ones come just
    before the last cut, to be computed while earlier buckets are being sent.
    """
    total = max(sum(sizes), 1)
    backwards = range(len(sizes) - 1, -1, -1)
    quick = [index for index in backwards if not slow[index]]
    waiting = [index for index in backwards if slow[index]]

    waiting_size = sum(sizes[index] for index in waiting)
    ends = np.cumsum([sizes[index] for index in quick]) + waiting_size
    last_cut = max(cuts, default=1)
    place = np.searchsorted(ends, total * last_cut, side="right")
    order = np.array([*quick[:place], *waiting, *quick[place:]], int)

    starts = np.cumsum([0, *(sizes[index] for index in order)])[:-1]
    bucket_of = np.searchsorted(cuts, starts / total, side="right")

    def spoils_alignment(index: int) -> bool:
        return sizes[index] % _ALIGNMENT > 0

    buckets = [order[bucket_of == number].tolist() for number in np.unique(bucket_of)]
    return [sorted(members, key=spoils_alignment) for members in buckets]
