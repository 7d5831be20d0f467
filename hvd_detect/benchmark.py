"""Measure how fast a config trains on this machine, and where a step's time goes:

  horovodrun -np 4 python -m hvd_detect.benchmark --config retinanet_r50_coco --data FOLDER
  python -m hvd_detect.benchmark --config retinanet_r50_coco --ranks 1,2,4

Without --data, one generated batch is used again and again, and no weights are downloaded.
With --ranks, it launches each size itself, and prints and plots the scaling efficiency.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from hvd_detect.cli.command import Parser, run_command
from hvd_detect.cli.entry import fit_to_ranks, request_for
from hvd_detect.diagnostics.benchmarking.tables import scaling_table, step_table
from hvd_detect.distributed.launch import read_launch
from hvd_detect.distributed.startup import start_world_for
from hvd_detect.system import console

if TYPE_CHECKING:
    from hvd_detect.training.planning.request import Request


def parser() -> Parser:
    arguments = Parser("benchmark", __doc__)
    add = arguments.add_argument
    add("--config", metavar="NAME|FILE", help="the config to time (default: the same as train's)")
    add("--data", metavar="PATH", action="append", help="a dataset to read, as train would")
    add("--steps", metavar="N", type=int, default=20, help="how many steps to time (default: 20)")
    add("--ranks", metavar="1,2,4", help="launch each of these numbers of ranks on this host")
    add(
        "--hold-batch",
        action="store_true",
        help="with --ranks, give every job the global batch of the one with the most ranks",
    )
    add(
        "--plot",
        metavar="FILE",
        type=Path,
        help="with --ranks, where to write the plot (default: scaling.png)",
    )
    add("--json", action="store_true", help="print one JSON object for each number of ranks")
    add("overrides", nargs="*", metavar="key=value", help="settings, such as train.xla=false")
    return arguments


def main() -> None:
    arguments = parser().parse_intermixed_args()
    if arguments.steps < 1:
        parser().error("--steps takes a number from 1.")
    if (arguments.plot or arguments.hold_batch) and not arguments.ranks:
        parser().error("--plot and --hold-batch go with --ranks.")
    # A plan needs the name of an output folder, though nothing is written there.
    with tempfile.TemporaryDirectory() as output:
        # With --ranks too, this refuses a wrong config before any job is launched.
        request = request_for(arguments.config, arguments.data, None, output, arguments.overrides)
        if arguments.ranks is None:
            _time_this_job(request, arguments)
            return
    _time_each_number_of_ranks(arguments)


def _time_this_job(request: "Request", arguments: argparse.Namespace) -> None:
    world = start_world_for(request.settings)
    from hvd_detect.diagnostics.benchmarking.steps import time_steps  # imports TensorFlow

    request = fit_to_ranks(request, world)
    timing = time_steps(request, world, arguments.steps, synthetic=not arguments.data)
    if world.is_chief:
        console.say(json.dumps(timing) if arguments.json else step_table(timing))


def _time_each_number_of_ranks(arguments: argparse.Namespace) -> None:
    if read_launch().size > 1:
        parser().error("--ranks launches the ranks itself. Start it without a launcher.")
    from hvd_detect.diagnostics.benchmarking import scaling  # imports matplotlib

    command = [sys.executable, "-m", "hvd_detect.benchmark", f"--steps={arguments.steps}"]
    if arguments.config:
        command.append(f"--config={arguments.config}")
    if arguments.data:
        command += [f"--data={path}" for path in arguments.data]
    command += arguments.overrides

    plot = (arguments.plot or Path("scaling.png")).expanduser()
    timings = scaling.measure(command, arguments.ranks, plot, arguments.hold_batch)
    if arguments.json:
        console.say("\n".join(map(json.dumps, timings)))
    else:
        console.say(scaling_table(timings, plot))
    scaling.draw(timings, plot)


if __name__ == "__main__":
    run_command(main)
