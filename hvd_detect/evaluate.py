"""Score a run, or a COCO results file, with COCO's average precision:

  python -m hvd_detect.evaluate RUN [--data PATH]
  python -m hvd_detect.evaluate --results FILE --data FILE

Under horovodrun, the ranks share the images.
"""

import json
from pathlib import Path

from hvd_detect import console
from hvd_detect.command import Parser, run_command
from hvd_detect.config.loading import make_config, parse_overrides
from hvd_detect.distributed.launch import read_launch
from hvd_detect.distributed.startup import start_world
from hvd_detect.errors import InputError

_ADJUSTABLE = (
    *("model.detections.", "model.rpn.proposals", "model.rpn.candidates"),
    *("data.size", "data.short_side", "train.precision", "train.xla"),
)


def parser() -> Parser:
    arguments = Parser("evaluate", __doc__)
    add = arguments.add_argument
    add("run", nargs="?", metavar="RUN", help="a run's folder, or one of its checkpoints")
    add("--data", metavar="PATH", help="what to score on (default: the run's validation data)")
    add("--results", metavar="FILE", type=Path, help="score this COCO results file instead")
    add("--best", action="store_true", help="the run's best checkpoint instead of its last")
    add("--json", action="store_true", help="print one JSON object")
    add("overrides", nargs="*", metavar="key=value", help="such as model.detections.limit=300")
    return arguments


def main() -> None:
    arguments = parser().parse_intermixed_args()
    if arguments.results and arguments.run and "=" in arguments.run:
        arguments.run, arguments.overrides = None, [arguments.run, *arguments.overrides]
    if bool(arguments.run) == bool(arguments.results) or not (arguments.run or arguments.data):
        parser().error("give either a RUN, or --results FILE with --data FILE.")
    overrides = parse_overrides(arguments.overrides)
    if fixed := [
        k for k, v in overrides.items() if v is not None and not k.startswith(_ADJUSTABLE)
    ]:
        raise InputError(
            f"{fixed[0]} cannot be changed after training. These can: "
            + ", ".join(key.replace("detections.", "detections.*") for key in _ADJUSTABLE)
        )

    # The imports are late so that --help is quick, and so that TensorFlow starts as we set it up.
    record = None
    if arguments.run:
        world = start_world()
        from hvd_detect.evaluation.stored_run import score_run

        record = score_run(Path(arguments.run), arguments.data, arguments.best, overrides, world)
    elif read_launch().rank == 0:
        from hvd_detect.evaluation.results_file import score_results

        limit = make_config(overrides).model.detections.limit
        record = score_results(arguments.results, arguments.data, limit)
    if record:
        from hvd_detect.evaluation.tables import score_table

        title = f"step {record['step']} on {record['data']}\n" if arguments.run else ""
        console.say(json.dumps(record) if arguments.json else title + score_table(record))


if __name__ == "__main__":
    run_command(main)
