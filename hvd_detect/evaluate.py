"""Score a run, an exported model or a COCO results file:

  python -m hvd_detect.evaluate RUN [--data PATH]
  python -m hvd_detect.evaluate RUN --watch
  python -m hvd_detect.evaluate model.onnx
  python -m hvd_detect.evaluate pretrained:detr_r50 --data PATH
  python -m hvd_detect.evaluate --results FILE --data FILE

Under horovodrun, the ranks share the images.
"""

import argparse
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hvd_detect import console
from hvd_detect.command import Parser, run_command
from hvd_detect.config.loading import Settings, make_config, parse_adjustments
from hvd_detect.distributed.launch import read_launch
from hvd_detect.distributed.startup import start_world
from hvd_detect.entry import model_at
from hvd_detect.errors import InputError
from hvd_detect.quiet_tensorflow import prepare_for_saved_models

if TYPE_CHECKING:
    from hvd_detect.evaluation.extras import Extras


def parser() -> Parser:
    arguments = Parser("evaluate", __doc__)
    add = arguments.add_argument
    add("run", nargs="?", metavar="RUN", help="a run, a checkpoint, an export or pretrained:NAME")
    add("--data", metavar="PATH", action="append", help="to score on, in place of the run's own")
    add("--results", metavar="FILE", type=Path, help="score this COCO results file instead")
    add("--best", action="store_true", help="the run's best checkpoint instead of its last")
    add("--voc", action="store_true", help="also Pascal VOC's mAP")
    add("--plots", metavar="DIR", type=Path, help="draw precision-recall curves and confusions")
    add("--watch", action="store_true", help="score each new checkpoint until the run ends")
    add("--patience", metavar="SECONDS", type=float, default=7200, help="longest wait for one")
    add("--json", action="store_true", help="print one JSON object")
    arguments.add_allow_import()
    add("overrides", nargs="*", metavar="key=value", help="such as model.detections.limit=300")
    return arguments


def main(words: Sequence[str] | None = None) -> None:
    arguments = parser().parse_intermixed_args(words)
    if len(set(arguments.data or ())) > 1:
        parser().error("evaluate scores one --data at a time. Run it once for each.")
    arguments.data = arguments.data[0] if arguments.data else None
    if arguments.results and arguments.run and "=" in arguments.run:
        arguments.run, arguments.overrides = None, [arguments.run, *arguments.overrides]
    if bool(arguments.run) == bool(arguments.results) or not (arguments.run or arguments.data):
        parser().error("give either a RUN, or --results FILE with --data FILE.")
    if arguments.watch and (arguments.best or arguments.results or "pretrained:" in arguments.run):
        parser().error("--watch follows a run in training, without --best or --results.")
    overrides = parse_adjustments(arguments.overrides)
    # The imports are late so that --help is quick, and so that TensorFlow starts as we set it up.
    from hvd_detect.evaluation.extras import Extras
    from hvd_detect.evaluation.tables import headline, score_table

    def show(record: dict[str, Any]) -> None:
        model = f"step {record['step']}" if record.get("step") else arguments.run
        title = f"{model} on {record['data']}" if arguments.run else ""
        text = (
            f"{title}: {headline(record)}" if arguments.watch else f"{title}\n{score_table(record)}"
        )
        console.say(json.dumps(record) if arguments.json else text.lstrip("\n"))

    extras = Extras(arguments.voc, arguments.plots)
    if arguments.run:
        _score_model(arguments, overrides, extras, show)
    elif read_launch().rank == 0:
        from hvd_detect.evaluation.results_file import score_results
        from hvd_detect.evaluation.scores import scoring_limit

        limit = scoring_limit(make_config(overrides))
        show(score_results(arguments.results, arguments.data, limit, extras))


def _score_model(
    arguments: argparse.Namespace,
    overrides: Settings,
    extras: "Extras",
    show: Callable[[dict[str, Any]], None],
) -> None:
    run, data = Path(arguments.run).expanduser(), arguments.data
    if (run / "saved_model.pb").exists():
        prepare_for_saved_models()
    world = start_world()
    from hvd_detect.evaluation.stored_run import score_run
    from hvd_detect.evaluation.watching import watch
    from hvd_detect.serving.exported import Exported
    from hvd_detect.serving.scoring import score_exported

    if exported := world.from_chief(lambda: Exported.at(run)):
        if overrides.keys() - {"scoring.limit"} or arguments.best or arguments.watch:
            raise InputError(
                f"{run} is exported, so --best, --watch and the model's settings do not apply."
            )
        record = score_exported(exported, data, extras, world, overrides)
    elif arguments.watch:
        return watch(run, data, overrides, extras, arguments.patience, world, show)
    else:
        model = world.from_chief(lambda: model_at(run), "fetching the weights")
        record = score_run(model, data, arguments.best, overrides, world, extras)
    if record:
        show(record)


if __name__ == "__main__":
    run_command(main)
