"""The checks of `doctor`. They take the same route through Horovod as training does."""

import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hvd_detect.config.keys import updated
from hvd_detect.config.loading import make_config, read_settings
from hvd_detect.config.schema import Config
from hvd_detect.data.dataset import Dataset
from hvd_detect.data.formats.shapes import generate_shapes
from hvd_detect.distributed.agreement import (
    require_same_software,
    versions,
    warn_of_outdated_builds,
)
from hvd_detect.distributed.optimizer import GradientSum
from hvd_detect.distributed.placement import automatic_settings, describe, require_usable_gpus
from hvd_detect.distributed.replicas import ReplicaCheck
from hvd_detect.distributed.stalls import name_ranks
from hvd_detect.distributed.world import World
from hvd_detect.errors import RankError, RunError
from hvd_detect.runs.checkpoints import Progress
from hvd_detect.system import console
from hvd_detect.training.planning.local_batches import divide_batch
from hvd_detect.training.planning.plan import Plan
from hvd_detect.training.step.replica import Replica

# The test of the all-reduce.
_MEGABYTES = 64
_TIMED_ROUNDS = 5

# The test of a training.
_STEPS = 5
_LOSS_LIMIT = 1e-3  # as a fraction of the loss
_WEIGHT_LIMIT = 1e-2  # as a fraction of how far the weights moved
# Plain SGD without clipping hides no difference.
_SETTINGS = {
    "model.norm": "group",
    "model.frozen_stages": 0,
    "data.size": 96,
    "train.precision": "float32",
    "train.allreduce_precision": "float32",
    "optimizer.type": "sgd",
    "optimizer.learning_rate": 0.02,
    "optimizer.scaling": "none",
    "optimizer.warmup_steps": 0,
    "optimizer.clip_norm": 0.0,
}


class _Training(NamedTuple):
    losses: np.ndarray  # [steps]
    movement: np.ndarray  # [weights]: how far each has moved from its first value


class _Comparison(NamedTuple):
    agrees: bool
    report: str


def run_checks(world: World) -> None:
    """Runs the checks, and raises at the first that fails."""
    _say_once(world, _table_of_ranks(world))
    require_same_software(world)
    require_usable_gpus(world.placements)
    world.check_devices()

    nccl = "in use" if world.backend.startswith("NCCL") else "not in use"
    _say_once(world, f"\n{describe(world.placements, world.backend)}")
    _say_once(world, f"Horovod: {world.build}; NCCL is {nccl}")
    warn_of_outdated_builds(world)
    for software in dict.fromkeys(each.software for each in world.placements if each.software):
        _say_once(world, f"GPU: {software.describe()}")

    if world.size > 1:
        _say_once(world, f"all-reduce: {_check_all_reduce(world)}")
    _say_once(world, f"training: {_check_training(world)}")
    advice = " To test several ranks, use a launcher." if world.size == 1 else ""
    _say_once(world, f"\nAll checks passed.{advice}")


def _say_once(world: World, text: str) -> None:
    if world.is_chief:
        console.say(text)


def _table_of_ranks(world: World) -> str:
    placement = world.placement
    facts = {
        "rank": placement.rank,
        "host": placement.host,
        "device": f"GPU {placement.gpu.label}" if placement.gpu else "CPU",
        "threads": placement.threads,
        **versions(),
    }
    header = list(facts)
    rows = world.gather(list(facts.values()))
    return console.table([header, *rows], text_columns=len(header))


def _check_all_reduce(world: World) -> str:
    """Sums a large tensor several times. Returns a line on the speed, or raises at a wrong sum."""
    # Small whole numbers add up exactly, in any order.
    length = _MEGABYTES * 10**6 // tf.float32.size
    pattern = tf.cast(tf.range(length) % 251, tf.float32)
    local = pattern + world.rank
    expected = pattern * world.size + sum(range(world.size))
    # One bucket tests the links alone. The training that follows tests the overlap.
    gradient_sum = GradientSum(world, 1)
    reduce = tf.function(lambda bucket: gradient_sum([bucket], bucket[:1]), autograph=False)

    seconds = []
    wrong_values = 0
    for _ in range(1 + _TIMED_ROUNDS):
        with world.doing("the test all-reduce", "connecting"):
            started = time.perf_counter()
            (found,), _ = reduce(local)
            found[0].numpy()  # waits for a GPU to finish
            seconds.append(time.perf_counter() - started)
        wrong_values += int(tf.math.count_nonzero(found != expected))
    ranks = [rank for rank, count in enumerate(world.gather(wrong_values)) if count]
    if ranks:
        raise RunError(
            f"the all-reduce gave wrong sums at {name_ranks(ranks, world.hosts)}. Do not train "
            "here. With GPUs, try NCCL_P2P_DISABLE=1 (docs/clusters.md)."
        )
    # The first round also traces the graph and connects the ranks.
    median = float(np.median(seconds[1:]))
    # In a ring, each rank sends nearly twice the tensor.
    per_link = _MEGABYTES / median * 2 * (world.size - 1) / world.size
    return f"exact; {_MEGABYTES} MB in {median * 1000:.0f} ms, {per_link:.0f} MB/s on each link"


def _check_training(world: World) -> str:
    """Trains on one rank and on all. Returns a line on their agreement, or raises without it."""
    batch = max(8, 2 * world.size)
    settings = read_settings("demo")
    settings |= automatic_settings(world.placements, make_config(settings).model)
    settings |= _SETTINGS
    config = make_config(settings | {"train.global_batch": batch, "train.batch_per_rank": None})
    without_overlap = updated(config, {"train.overlap": False})
    alone = World(world.placement, world.limits)
    expected = world.from_chief(
        lambda: _train(without_overlap, alone, micro_batch=8), "training on one rank"
    )
    # A single process compares passes of two sizes instead.
    compared = f"{world.size} ranks against one" if world.size > 1 else "two passes against one"
    trial = f"{_STEPS} steps of {batch} images, {compared}"

    first = _compare(config, world, expected)
    if first.agrees:
        return f"{trial}: {first.report}"
    _say_once(world, "training: the steps disagree; trying them with train.overlap=false")
    second = _compare(without_overlap, world, expected)
    if second.agrees:
        advice = "The overlap is at fault. Add train.overlap=false to every training here."
    else:
        advice = (
            "That is more than rounding, with the overlap and without it. Run doctor on fewer "
            "hosts or GPUs to find the faulty one."
        )
    raise RunError(
        f"{trial}: {first.report}.\nWith train.overlap=false: {second.report}.\n{advice}"
    )


def _compare(config: Config, world: World, expected: _Training) -> _Comparison:
    """Trains on all ranks, and compares that with `expected`. Every rank gets rank 0's verdict."""
    try:
        found = _train(config, world, micro_batch=4)
    except RankError:
        raise
    except RunError as error:
        # The replicas have drifted apart, or a loss is not finite. Every rank has raised that.
        first_sentence, _, _ = str(error).partition(". ")
        return _Comparison(agrees=False, report=first_sentence)
    loss_error = float(abs(found.losses / expected.losses - 1).max())
    distance = np.linalg.norm(found.movement - expected.movement)
    weight_error = float(distance / np.linalg.norm(expected.movement))
    agrees = loss_error < _LOSS_LIMIT and weight_error < _WEIGHT_LIMIT
    report = f"losses differ by {loss_error:.0e}, weights by {weight_error:.0e} of their movement"
    return world.broadcast(_Comparison(agrees, report))


def _train(config: Config, world: World, micro_batch: int) -> _Training:
    plan = Plan(
        config=config,
        output=Path(),
        dataset=Dataset(generate_shapes("train", 64), None),
        local_batches=divide_batch(config.train, world.size),
        micro_batch=micro_batch,
        batch_per_rank=None,
        start=Progress(),
        last_step=_STEPS,
    )
    replica = Replica(plan, world, times_steps=False)
    start = _flat_weights(replica)
    steps = []
    for _ in range(_STEPS):
        steps += replica.advance()
    steps += replica.finish()
    check_replicas = ReplicaCheck(world, replica.variables)
    check_replicas(_STEPS)
    losses = np.array([step.metrics.loss for step in steps])
    return _Training(losses, _flat_weights(replica) - start)


def _flat_weights(replica: Replica) -> np.ndarray:
    return np.concatenate([each.numpy().ravel() for each in replica.optimizer.weights])
