"""Times real training steps on the ranks that are there. Nothing is written."""

import itertools
import resource
import time
from dataclasses import replace

import numpy as np
import tensorflow as tf

from hvd_detect.data.dataset import Dataset
from hvd_detect.data.formats.layouts import SHAPES
from hvd_detect.data.formats.shapes import generate_shapes
from hvd_detect.diagnostics.benchmarking.tables import Timing
from hvd_detect.distributed.placement import describe
from hvd_detect.distributed.world import World
from hvd_detect.nn.scope import assign, values_of
from hvd_detect.training.feed import Feed
from hvd_detect.training.logging import reporting
from hvd_detect.training.planning.plan import Plan, make_plan
from hvd_detect.training.planning.request import Request
from hvd_detect.training.preflight import check_ranks
from hvd_detect.training.step.replica import FIRST_TIMED, Replica, Step

# On CPUs, and on GPUs, whose first steps wait for the device.
_WARM_UP_STEPS = 3, FIRST_TIMED
_GENERATED_IMAGES = 16
_LOADER_SECONDS = 1.0
_ENDLESS = 10**9  # steps


def time_steps(request: Request, world: World, steps: int, synthetic: bool) -> Timing:
    check_ranks(request, world)
    plan = world.from_chief(lambda: _plan(request, world, synthetic), "reading the data")
    replica = Replica(plan, world, times_steps=True)
    if synthetic:
        replica.batches = itertools.repeat(next(replica.batches))
    else:
        world.from_chief(replica.load_weights, "loading the weights")
        assign(replica.weights, world.from_chief(lambda: values_of(replica.weights)))
    warm_up = [replica.step() for _ in range(_WARM_UP_STEPS[bool(world.placement.gpu)])]
    measured: list[Step] = []
    while len(measured) < steps:
        # All ranks meet a new canvas at the same step.
        measured += [step for step in replica.advance() if not step.compiled]
    replica.finish()
    times = [(step.seconds, step.data_seconds) for step in measured]
    whole, waiting = np.mean(world.gather(times), axis=0).T
    computing = world.gather(_compute_seconds(measured) or _compute_seconds(warm_up[1:]))
    compute = float((whole - waiting).mean())
    if world.size > 1:
        compute = min(float(np.mean(computing)) or np.inf, compute)
    updating = world.gather(_update_seconds(measured) or _update_seconds(warm_up[1:]))
    host, gpu = np.max(world.gather(_peak_bytes(world)), axis=0).tolist()
    loader = None if synthetic else min(world.gather(_loader_speed(plan, world)))
    return {
        "setup": _setup(replica.plan, world, synthetic),
        "ranks": world.size,
        "global_batch": plan.global_batch,
        "images_per_second": plan.global_batch / whole.mean(),
        "images_per_second_range": [plan.global_batch / x for x in (whole.max(), whole.min())],
        "step_seconds": whole.mean(),
        "input_seconds": waiting.mean(),
        "compute_seconds": compute,
        "update_seconds": min(float(np.mean(updating)), compute),
        "all_reduce_seconds": (whole - waiting).mean() - compute,
        "gradient_bytes": replica.buckets.bytes,
        "peak_host_bytes": host,
        "peak_gpu_bytes": gpu,
        "loader_images_per_second": loader,
    }


def _compute_seconds(steps: list[Step]) -> float:
    """What the timed ones took without the all-reduce, or zero if none was timed."""
    timed = [x for x in steps if x.all_reduce_seconds and not x.compiled]
    seconds = [x.seconds - x.data_seconds - x.all_reduce_seconds for x in timed]
    return float(np.mean(seconds)) if seconds else 0.0


def _update_seconds(steps: list[Step]) -> float:
    """What the update took in the timed ones, or zero if none was timed."""
    seconds = [x.update_seconds for x in steps if x.update_seconds and not x.compiled]
    return float(np.mean(seconds)) if seconds else 0.0


def _plan(request: Request, world: World, synthetic: bool) -> Plan:
    overrides = request.overrides | {"train.patience": None}
    overrides |= {"data.path": SHAPES} if synthetic else {}
    dataset = Dataset(generate_shapes("train", _GENERATED_IMAGES), None) if synthetic else None
    plan = make_plan(replace(request, overrides=overrides), world.placements, dataset=dataset)
    return replace(plan, last_step=_ENDLESS)


def _setup(plan: Plan, world: World, synthetic: bool) -> str:
    source = "one generated batch" if synthetic else plan.config.data.path
    return (
        f"{reporting.model_title(plan.config.model)}, on {source}\n"
        f"{describe(world.placements, world.backend)}\n"
        f"{reporting.batch_sum(plan)}, {reporting.arithmetic(plan.config)}"
    )


def _peak_bytes(world: World) -> tuple[int, int]:
    on_gpu = tf.config.experimental.get_memory_info("GPU:0")["peak"] if world.placement.gpu else 0
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, on_gpu


def _loader_speed(plan: Plan, world: World) -> float:
    """Images per second with the recipe's augmentation, while the other ranks load too."""
    rows = max(plan.local_batches)
    with world.doing("timing the loader"):
        batches = Feed(plan, world.rank).batches(rows, world.placement.threads)
        next(batches)
        started, count = time.perf_counter(), 0
        while (seconds := time.perf_counter() - started) < _LOADER_SECONDS or count < 10:
            next(batches)
            count += 1
    return count * rows / seconds
