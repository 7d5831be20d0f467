"""Checks that all ranks still hold the same model."""

import zlib
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from hvd_detect import console
from hvd_detect.distributed.world import World
from hvd_detect.errors import RunError

# Of a tensor's largest value: a thousand roundings of float32.
_ROUNDING = 1e-4


def check_replicas(world: World, variables: Mapping[str, tf.Variable], step: int) -> None:
    """Mends a drift within rounding, which unlike devices cause. Anything larger stops the run."""
    if world.size == 1:
        return
    fingerprints = world.gather({name: zlib.crc32(v.numpy()) for name, v in variables.items()})
    differing = [name for name in variables if len({each[name] for each in fingerprints}) > 1]
    if not differing:
        return
    reference = world.broadcast({name: variables[name].numpy() for name in differing})
    drifts = [(_drift(variables[name].numpy(), reference[name]), name) for name in differing]
    worst = world.gather(max(drifts))
    rank = max(range(world.size), key=worst.__getitem__)
    drift, name = worst[rank]
    if drift > _ROUNDING:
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
    drift = np.abs(value - reference).max() / max(float(np.abs(reference).max()), 1e-12)
    return float(drift) if np.isfinite(drift) else np.inf
