"""Checks that all ranks still hold the same model."""

from collections.abc import Mapping
from itertools import compress

import numpy as np
import tensorflow as tf

from hvd_detect.distributed.world import World
from hvd_detect.errors import RunError
from hvd_detect.system import console

# A drift of up to this fraction of a tensor's largest value is mended. It amounts to a thousand
# roundings of float32.
_LARGEST_MENDED_DRIFT = 1e-4


class ReplicaCheck:
    """Compares the ranks' variables whenever it is called.

    Different devices round differently, so a small drift is mended. A larger one stops the run.
    """

    def __init__(self, world: World, variables: Mapping[str, tf.Variable]) -> None:
        self._world = world
        self._variables = variables
        self._checksums = self._sum_bits
        if world.placement.gpu:
            # The variables stay on the device, where only XLA works in int32.
            self._checksums = tf.function(self._sum_bits, autograph=False, jit_compile=True)

    def __call__(self, step: int) -> None:
        if self._world.size == 1:
            return
        with self._world.doing("comparing the replicas"):
            # checksums: [ranks, variables]
            checksums = np.array(self._world.gather(self._checksums().numpy()))
            differs = (checksums != checksums[0]).any(axis=0)
        if differing := list(compress(self._variables, differs)):
            _mend(self._world, self._variables, differing, step)

    def _sum_bits(self) -> tf.Tensor:
        """Returns a checksum of each variable, the sum of its bit patterns: [variables], int32."""
        bits = (tf.bitcast(each.value(), tf.int32) for each in self._variables.values())
        return tf.stack([tf.reduce_sum(each) for each in bits])


def _mend(
    world: World, variables: Mapping[str, tf.Variable], differing: list[str], step: int
) -> None:
    """Gives the `differing` variables rank 0's values, or raises if any has drifted too far."""
    reference = world.broadcast({name: variables[name].numpy() for name in differing})
    drifts = [(_drift(variables[name].numpy(), reference[name]), name) for name in differing]
    worst_by_rank = world.gather(max(drifts))
    rank = worst_by_rank.index(max(worst_by_rank))
    drift, name = worst_by_rank[rank]
    if drift > _LARGEST_MENDED_DRIFT:
        raise RunError(
            f"step {step}: the replicas have drifted apart. On rank {rank} "
            f"({world.placements[rank].host}), {name} differs from rank 0's by {drift:.2g} of its "
            "size.\nNo checkpoint holds these weights. Check that rank's hardware and its "
            "Horovod build, then run the same command to resume."
        )
    for name, value in reference.items():
        variables[name].assign(value)
    if world.is_chief:
        console.say(f"step {step}: a rounding drift of {drift:.1g} on rank {rank} was mended")


def _drift(value: np.ndarray, reference: np.ndarray) -> float:
    """Returns the largest difference of two arrays, relative to the reference's largest value."""
    largest_value = max(float(np.abs(reference).max()), 1e-12)
    drift = np.abs(value - reference).max() / largest_value
    return float(drift) if np.isfinite(drift) else np.inf
