"""Measure how fast a config trains on this machine, and where a step's time goes:

  horovodrun -np 4 python -m hvd_detect.benchmark --config retinanet_r50_coco --data FOLDER
  python -m hvd_detect.benchmark --config retinanet_r50_coco --ranks 1,2,4

Without --data, one generated batch is used again and again, and no weights are downloaded.
With --ranks, it launches each size itself, and prints and plots the scaling efficiency.
"""

import json
import sys
import tempfile
from pathlib import Path

from hvd_detect.cli.command import Parser, run_command
from hvd_detect.cli.entry import fit_to_ranks, request_for
from hvd_detect.diagnostics.benchmarking.tables import scaling_table, step_table
from hvd_detect.distributed.launch import read_launch
from hvd_detect.distributed.startup import start_world_for
from hvd_detect.system import console


def parser() -> Parser:
    arguments = Parser("benchmark", __doc__)
    add = arguments.add_argument
    add("--config", metavar="NAME|FILE", help="as for train, with the same default")
    add("--data", metavar="PATH", action="append", help="real input, as for train")
    add("--steps", metavar="N", type=int, default=20, help="how many to time (default: 20)")
    add("--ranks", metavar="1,2,4", help="launch each of these numbers of ranks on this host")
    meaning = "with --ranks, divide one global batch among them: that of the most ranks"
    add("--hold-batch", action="store_true", help=meaning)
    add("--plot", metavar="FILE", type=Path, help="with --ranks (default: scaling.png)")
    add("--json", action="store_true", help="print one JSON object for each number of ranks")
    add("overrides", nargs="*", metavar="key=value", help="settings, such as train.xla=false")
    return arguments


def main() -> None:
    arguments = parser().parse_intermixed_args()
    if arguments.steps < 1:
        parser().error("--steps takes a number from 1.")
    if (arguments.plot or arguments.hold_batch) and not arguments.ranks:
        parser().error("--plot and --hold-batch go with --ranks.")
    # It stays empty: a plan needs the name of a folder.
    with tempfile.TemporaryDirectory() as unused:
        request = request_for(arguments.config, arguments.data, None, unused, arguments.overrides)
        if arguments.ranks is None:
            world = start_world_for(request.settings)
            from hvd_detect.diagnostics.benchmarking.steps import time_steps  # imports TensorFlow

            timing = time_steps(
                fit_to_ranks(request, world), world, arguments.steps, synthetic=not arguments.data
            )
            if world.is_chief:
                console.say(json.dumps(timing) if arguments.json else step_table(timing))
            return
    if read_launch().size > 1:
        parser().error("--ranks launches the ranks itself. Start it without a launcher.")
    from hvd_detect.diagnostics.benchmarking import scaling

    flags = [f"--config={arguments.config}"] if arguments.config else []
    flags += [f"--data={path}" for path in arguments.data or ()]
    command = [sys.executable, "-m", "hvd_detect.benchmark", f"--steps={arguments.steps}", *flags]
    plot = (arguments.plot or Path("scaling.png")).expanduser()
    timings = scaling.measure(
        [*command, *arguments.overrides], arguments.ranks, plot, arguments.hold_batch
    )
    lines = map(json.dumps, timings) if arguments.json else [scaling_table(timings, plot)]
    console.say("\n".join(lines))
    scaling.draw(timings, plot)


if __name__ == "__main__":
    run_command(main)
