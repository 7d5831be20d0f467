"""Runs train with a fault planted in one rank: python -m tests.cluster.faults FAULT ARGUMENTS..."""

import os
import signal
import sys
import time
from itertools import count

from hvd_detect import train
from hvd_detect.cli.command import run_command
from hvd_detect.distributed.launch import read_launch
from hvd_detect.errors import InputError
from tests import jobs

RANK = read_launch().rank


def before(owner, name, action, rank, call=1):
    """Do `action` on that rank before that call of `owner.name`; with `call=None`, before each."""
    original, calls = getattr(owner, name), count(1)

    def planted(*arguments, **options):
        if rank == RANK and call in (None, next(calls)):
            action()
        return original(*arguments, **options)

    setattr(owner, name, planted)


def hang():
    time.sleep(10_000)


def out_of_memory(_):
    import tensorflow as tf

    from hvd_detect.training.step.graph import StepGraph

    # The first step computes twice, so this is step 8.
    before(StepGraph, "launch", lambda: tf.ones([1 << 23, 1 << 23]), rank=1, call=9)


def bug_on_every_rank(_):
    from hvd_detect.training.step.graph import StepGraph

    before(StepGraph, "launch", lambda: 1 / 0, RANK, call=8)


def stuck_reading(_):
    from hvd_detect.data.loading import fetching

    before(fetching, "encoded_image", hang, rank=1, call=40)


def endless_download(_):
    from hvd_detect.training.step import replica

    before(replica, "load_first_weights", hang, rank=0)


def first_all_reduce_hangs(world):
    """As when NCCL cannot connect: each rank is in the all-reduce, and they never meet."""
    from hvd_detect.distributed.horovod_world import hvd

    if RANK == 1:
        world.distribute = lambda optimizer: hvd.DistributedOptimizer(optimizer, op=hvd.Sum)


def slow_honest_work(_):
    from hvd_detect.runs import checkpoints
    from hvd_detect.training.logging import recorder
    from hvd_detect.training.planning import new_run
    from hvd_detect.training.step import replica

    for owner, name in (
        (new_run, "CheckedData"),
        (replica, "load_first_weights"),
        (checkpoints, "write_checkpoint"),
        (recorder, "score_model"),
    ):
        before(owner, name, lambda: time.sleep(6), rank=0)


def killed_while_saving(_):
    from hvd_detect.runs import checkpoints

    # Two calls a checkpoint: the third checkpoint has its weights, and no more.
    before(checkpoints, "save_file", lambda: os.kill(os.getpid(), signal.SIGKILL), rank=0, call=6)


def slow_rank(_):
    from hvd_detect.training.step.graph import StepGraph

    compute = StepGraph.launch

    def slowly(self, *arguments):
        time.sleep(0.04 * self.rows * RANK)
        return compute(self, *arguments)

    StepGraph.launch = slowly


def running_ahead(world):
    """No fault, but the order of work on a GPU."""
    jobs.run_ahead(world)


def other_versions_then_settings(world):
    """Both refusals in one launch."""
    from hvd_detect.distributed import agreement

    real = agreement.versions
    agreement.versions = lambda: real() | ({"NumPy": "1.0"} if RANK else {})
    try:
        agreement.require_same_software(world)
    except InputError as error:
        print(error if world.is_chief else "", flush=True)
    agreement.versions = real


def main():
    fault, start_world = sys.argv.pop(1), train.start_world_for
    if fault == "other_versions_then_settings" and RANK == 1:
        sys.argv.append("train.seed=7")

    def start_with_fault(*arguments):
        if fault == "never_starts" and RANK == 1:
            hang()
        world = start_world(*arguments)
        globals()[fault](world)
        return world

    train.start_world_for = start_with_fault
    train.main()


if __name__ == "__main__":
    run_command(main)
