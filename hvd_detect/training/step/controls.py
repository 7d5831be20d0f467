"""What goes into a step, what its ranks sum besides the gradients, and what comes out.

Each travels as one float32 vector, since every copy to or from a GPU, and every all-reduce, has a
cost of its own. Only this file knows where a field lies in its vector.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf


class ControlFlags(NamedTuple):
    """Requests that travel with the gradients, so that all ranks act after the same step."""

    stop: bool = False
    save: bool = False
    regroup: bool = False
    report_unreadable: bool = False

    @property
    def need_checkpoint(self) -> bool:
        return self.save or self.stop or self.regroup

    def union(self, other: "ControlFlags") -> "ControlFlags":
        return ControlFlags(*(ours or theirs for ours, theirs in zip(self, other, strict=True)))


NO_FLAGS = ControlFlags()
_FLAGS = len(ControlFlags._fields)


class StepControls(NamedTuple):
    """What a step takes from the host, besides its batch. In the graph, each field is a tensor."""

    learning_rate: float | tf.Tensor
    apply_update: bool | tf.Tensor  # if false, the step only measures, and changes nothing
    counted: np.ndarray | tf.Tensor  # [rows]: 1 for an image that counts, 0 for any other
    flags: ControlFlags | tf.Tensor
    rank_seconds: np.ndarray | tf.Tensor  # [ranks]: this rank's last time to compute; others are 0

    def pack(self) -> np.ndarray:
        return np.hstack(self).astype(np.float32)

    @staticmethod
    def unpack(packed: tf.Tensor, rows: int) -> "StepControls":
        rate, apply_update, counted, flags, seconds = tf.split(packed, [1, 1, rows, _FLAGS, -1])
        return StepControls(rate[0], apply_update[0] > 0, counted, flags, seconds)


class Totals(NamedTuple):
    """What the ranks sum besides the gradients. Each field is a vector."""

    loss_terms: tf.Tensor
    flags: tf.Tensor
    rank_seconds: tf.Tensor
    moving_updates: tf.Tensor
    # Empty unless the buckets are float16. These are known last, so they are appended to the rest.
    gradient_norms: tf.Tensor

    def pack(self) -> tf.Tensor:
        return tf.concat(list(self), 0)

    @staticmethod
    def unpack(packed: tf.Tensor, terms: int, ranks: int, moving_values: int) -> "Totals":
        return Totals(*tf.split(packed, [terms, _FLAGS, ranks, moving_values, -1]))


class StepMetrics(NamedTuple):
    """What a step gives. It is the same on every rank, but for `image_losses`."""

    loss: float  # the mean over the global batch, like each of its terms
    gradient_norm: float
    loss_scale: float
    overflowed: bool  # in a float16 all-reduce, though each rank's gradients were finite
    normaliser_counts: list[float]  # the update of each moving normaliser
    terms: dict[str, float]
    flags: ControlFlags
    rank_seconds: np.ndarray  # [ranks]
    image_losses: np.ndarray  # [local batch]

    @staticmethod
    def pack(
        *,
        loss: tf.Tensor,
        gradient_norm: tf.Tensor,
        loss_scale: tf.Tensor,
        overflowed: tf.Tensor,
        normaliser_counts: Sequence[tf.Tensor],
        totals: Totals,
        image_losses: tf.Tensor,
    ) -> tf.Tensor:
        scalars = [loss, gradient_norm, loss_scale, tf.cast(overflowed, tf.float32)]
        vectors = [totals.loss_terms, totals.flags, totals.rank_seconds, image_losses]
        return tf.concat([tf.stack([*scalars, *normaliser_counts]), *vectors], 0)

    @staticmethod
    def unpack(
        packed: np.ndarray, normalisers: int, term_names: Sequence[str], ranks: int
    ) -> "StepMetrics":
        ends = np.cumsum([4, normalisers, len(term_names), _FLAGS, ranks])
        scalars, counts, terms, flags, rank_seconds, image_losses = np.split(packed, ends)
        loss, gradient_norm, loss_scale, overflowed = scalars.tolist()
        return StepMetrics(
            loss=loss,
            gradient_norm=gradient_norm,
            loss_scale=loss_scale,
            overflowed=bool(overflowed),
            normaliser_counts=counts.tolist(),
            terms=dict(zip(term_names, terms.tolist(), strict=True)),
            flags=ControlFlags(*map(bool, flags)),
            rank_seconds=rank_seconds,
            image_losses=image_losses,
        )
