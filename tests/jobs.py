"""Several pieces of work in one launch, since a launch is slow: python -m tests.jobs JSON

The argument is a list of [function name, arguments...].
"""

import json
import sys
from functools import partial
from pathlib import Path

from hvd_detect import train as train_command
from hvd_detect.cli.command import run_command
from hvd_detect.cli.entry import fit_to_ranks, request_for
from hvd_detect.distributed.startup import start_world_for
from hvd_detect.errors import RunError


def train(world, *arguments):
    from hvd_detect.training import job

    job.train(fit_to_ranks(request_for(**train_command.read_arguments(arguments)), world), world)


def train_until_it_fails(world, *arguments):
    try:
        train(world, *arguments)
    except RunError as error:
        ranks = world.gather(world.rank)
        if world.is_chief:
            print(f"ranks {ranks} stopped: {error}", flush=True)


def evaluate(world, run, output):
    from tests.scoring import score_run

    if record := score_run(Path(run), world):
        Path(output).write_text(json.dumps(record))


def remove_all_reduce(world):
    world.distribute = lambda optimizer: optimizer


def run_ahead(_):
    """From here on, outcomes are read a step late, as on a GPU."""
    from hvd_detect.training.step import replica

    replica.runs_ahead = lambda _: True


def seed_each_rank_differently(world):
    """From here on, only the initial broadcast can make the replicas agree."""

    from hvd_detect.training.step import replica

    build = replica.build_model
    replica.build_model = lambda *given: build(*given[:3], seed=given[3] + world.rank)


def drift_by_rounding(world, output):
    import tensorflow as tf

    from hvd_detect.distributed.replicas import ReplicaCheck

    variable = tf.Variable([1.0, 2.0 + world.rank * 1e-6])
    ReplicaCheck(world, {"weight": variable})(step=7)
    values = world.gather(variable.numpy().tolist())
    if world.is_chief:
        Path(output).write_text(json.dumps(values))


def sync_norm_on_three_and_one(world, output):
    import numpy as np

    from hvd_detect.training.step.gradients import differentiable_sum
    from tests.nn.batch_norm import by_our_layer

    rows = [slice(3), slice(3, 4)][world.rank]
    first, second = world.gather(by_our_layer("sync", rows, partial(differentiable_sum, world)))
    joined = {name: np.concatenate([first[name], second[name]]) for name in ("outputs", "inputs")}
    summed = {name: first[name] + second[name] for name in ("scale", "bias")}
    if world.is_chief:
        np.savez(output, **second | joined | summed)


def damage_after_the_checks(world, *images):
    """The first is cut short, and the rest go missing."""
    from hvd_detect.training import job

    check = job.check_images

    def check_and_damage(*arguments):
        job.check_images = check
        check(*arguments)
        if world.is_chief:
            Path(images[0]).write_bytes(Path(images[0]).read_bytes()[:200])
            for image in images[1:]:
                Path(image).unlink()
        world.gather("damaged")

    job.check_images = check_and_damage


def list_modules(world, output):
    if world.is_chief:
        Path(output).write_text(json.dumps(sorted(sys.modules)))


def crash_last_rank(world):
    if world.rank == world.size - 1:
        raise ZeroDivisionError("a bug on one rank")
    world.gather("waiting for a rank that will not come")


def main():
    world = start_world_for({}, timeline="--profile" in sys.argv[1])
    for name, *arguments in json.loads(sys.argv[1]):
        globals()[name](world, *arguments)


if __name__ == "__main__":
    run_command(main)
