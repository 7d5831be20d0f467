"""Work on the stand-in, several pieces in one launch: python -m tests.gpu.jobs JSON

As tests/jobs.py, whose functions it adds to.
"""

import itertools
import json
import statistics
import time
from pathlib import Path

import numpy as np

from hvd_detect import train as train_command
from hvd_detect.cli.command import run_command
from hvd_detect.cli.entry import request_for
from tests import jobs
from tests.gpu import stand_in

# The first steps of a run wait for the device, on purpose.
WARM_UP = 12


def steps(world, output, speeds, *arguments):
    """Writes what one step costs the host and asks of the device, with the batch loaded once.

    `speeds` lists pairs: the arguments of `stand_in.set_speed`, and how many steps to count.
    """
    from hvd_detect.training.planning.plan import make_plan
    from hvd_detect.training.step.replica import Replica

    request = request_for(**train_command.read_arguments([*arguments, "train.steps=100000"]))
    replica = Replica(world.from_chief(lambda: make_plan(request, world.placements)), world)
    # XLA would simplify away a norm of zeros and ones, which no trained one is.
    random = np.random.default_rng(0)
    for variable in (x for x in replica.model.variables.values() if x.shape.rank == 1):
        variable.assign(random.uniform(0.5, 1, variable.shape).astype(np.float32))
    replica.batches = itertools.repeat(next(replica.batches))
    for _ in range(WARM_UP):
        replica.advance()
    sizes = {"gradient_bytes": replica.buckets.bytes, "buckets": len(replica.buckets.members)}
    found = [sizes | _measure(replica, speed, count) for speed, count in speeds]
    if world.is_chief:
        Path(output).write_text(json.dumps(found))


def _measure(replica, speed, count):
    stand_in.set_speed(*speed)
    rows = []
    for _ in range(3 + count):
        before = stand_in.counts() | {"seconds": time.perf_counter()}
        replica.advance()
        after = stand_in.counts() | {"seconds": time.perf_counter()}
        rows.append({name: after[name] - before[name] for name in after})
    replica.finish()
    stand_in.set_speed()
    # Medians, since a copy on another thread may fall into the next step.
    return {name: statistics.median(row[name] for row in rows[3:]) for name in rows[0]}


if __name__ == "__main__":
    jobs.steps = steps
    run_command(jobs.main)
