"""Score a run, an exported model or a results file, and say where it fails:

  hvd_detect evaluate RUN [--data PATH] [--split test] [--report FILE.html]
  hvd_detect evaluate RUN OTHER_RUN --report FILE.html
  hvd_detect evaluate RUN --watch
  hvd_detect evaluate RUN model.tflite
  hvd_detect evaluate model.onnx --data PATH
  hvd_detect evaluate pretrained:detr_r50 --data PATH
  hvd_detect evaluate --results FILE --data FILE

Under horovodrun, the ranks share the images.
"""

import argparse
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hvd_detect.cli.command import Parser, is_setting, run_command
from hvd_detect.cli.opening import open_model, prepare_to_open
from hvd_detect.config.loading import Settings, parse_adjustments
from hvd_detect.distributed.launch import read_launch
from hvd_detect.distributed.startup import start_world
from hvd_detect.errors import InputError
from hvd_detect.system import console

if TYPE_CHECKING:
    from hvd_detect.distributed.world import World
    from hvd_detect.evaluation.optional_outputs import OptionalOutputs


def parser() -> Parser:
    arguments = Parser("evaluate", __doc__)
    add = arguments.add_argument
    add(
        "words",
        nargs="*",
        metavar="RUN|key=value",
        help="runs, checkpoints, exports or pretrained:NAME, and settings such as data.size=640",
    )
    add(
        "--data",
        metavar="PATH",
        action="append",
        help="the data to score on (default: the run's own validation data)",
    )
    add(
        "--split",
        choices=("train", "val", "test"),
        help="the split to score, of --data or of the run's own data (default: val, or else test)",
    )
    add("--results", metavar="FILE", type=Path, help="score COCO results or a detections.json")
    add("--best", action="store_true", help="score the run's best checkpoint instead of its last")
    add("--voc", action="store_true", help="also give Pascal VOC's mAP")
    add("--plots", metavar="DIR", type=Path, help="draw precision-recall curves and confusions")
    add("--report", metavar="FILE.html", type=Path, help="write a page that shows the errors")
    arguments.add_threshold("of the detections behind precision, recall, F1 and the report")
    arguments.add_tile()
    add("--watch", action="store_true", help="score each new checkpoint until the run ends")
    add(
        "--patience",
        metavar="SECONDS",
        type=float,
        default=7200,
        help="how long --watch waits for a new checkpoint",
    )
    add("--json", action="store_true", help="print one JSON object for each model")
    arguments.add_allow_import()
    return arguments


def read_arguments(words: Sequence[str] | None) -> argparse.Namespace:
    """Parses the command line, and sorts its bare words into `runs` and `overrides`."""
    arguments = parser().parse_intermixed_args(words)
    runs = [word for word in arguments.words if not is_setting(word)]
    arguments.runs = [Path(run).expanduser() for run in dict.fromkeys(runs)]
    arguments.overrides = [word for word in arguments.words if word not in runs] + arguments.tile
    _refuse_conflicts(arguments)
    arguments.data = arguments.data[0] if arguments.data else None
    if arguments.report:
        arguments.report = arguments.report.expanduser()
    return arguments


def _refuse_conflicts(arguments: argparse.Namespace) -> None:
    refuse = parser().error
    runs = arguments.runs
    if len(set(arguments.data or ())) > 1:
        refuse("evaluate scores one --data at a time. Run it once for each.")
    gives_models = runs and not arguments.results
    gives_results = arguments.results and arguments.data and not runs
    if not (gives_models or gives_results):
        refuse("give either a RUN, or --results FILE with --data FILE.")
    is_one_run = len(runs) == 1 and "pretrained:" not in str(runs[0])
    if arguments.watch and (arguments.best or arguments.report or not is_one_run):
        refuse("--watch follows one run in training, without --best, --results or --report.")
    if arguments.plots and len(runs) > 1:
        refuse("--plots draws one model. To compare several, use --report.")
    if arguments.tile and not runs:
        refuse("--tile is for a model. For --results, give it to predict.")


def main(words: Sequence[str] | None = None) -> None:
    arguments = read_arguments(words)
    overrides = parse_adjustments(arguments.overrides)
    # The imports are late so that --help is quick, and so that TensorFlow starts as we set it up.
    from hvd_detect.evaluation.optional_outputs import OptionalOutputs

    extras = OptionalOutputs(
        voc=arguments.voc, plots=arguments.plots, threshold=arguments.threshold
    )
    if arguments.runs:
        prepare_to_open(arguments.runs)
        world = start_world()
        is_chief = world.is_chief
        if arguments.watch:
            _watch_run(arguments, overrides, extras, world)
        else:
            _score_models(arguments, overrides, extras, world)
    else:
        is_chief = read_launch().rank == 0
        if is_chief:
            _score_results(arguments, overrides, extras)
    if is_chief and arguments.report and not arguments.json:
        console.say(f"\nreport  {arguments.report}")


def _score_models(
    arguments: argparse.Namespace, overrides: Settings, extras: "OptionalOutputs", world: "World"
) -> None:
    from hvd_detect.evaluation.scoring import Scoring, score_all
    from hvd_detect.evaluation.tables import comparison

    job = Scoring(
        runs=arguments.runs,
        data=arguments.data,
        best=arguments.best,
        overrides=overrides,
        extras=extras,
        report=arguments.report,
        split=arguments.split,
    )
    records = {}
    for run, record in zip(job.runs, score_all(job, open_model, world), strict=True):
        records[str(run)] = record
        if world.is_chief:
            _show_model(arguments, run, record)
    if world.is_chief and len(job.runs) > 1:
        if len({record["val_checksum"] for record in records.values()}) > 1:
            console.warn("these models were scored on different data. Give them one with --data.")
        if not arguments.json:
            console.say(comparison(records))


def _watch_run(
    arguments: argparse.Namespace, overrides: Settings, extras: "OptionalOutputs", world: "World"
) -> None:
    from hvd_detect.evaluation.watching import watch
    from hvd_detect.serving.exported import Exported

    (run,) = arguments.runs
    if world.from_chief(lambda: Exported.at(run)):
        raise InputError(f"{run} is exported, so --watch does not apply.")
    show = partial(_show_model, arguments, run)
    watch(run, arguments.data, overrides, extras, arguments.patience, world, show, arguments.split)


def _score_results(
    arguments: argparse.Namespace, overrides: Settings, extras: "OptionalOutputs"
) -> None:
    from hvd_detect.evaluation.metrics.coco import COCO_LIMIT
    from hvd_detect.evaluation.results_file import score_results
    from hvd_detect.evaluation.tables import score_table

    report = None
    if arguments.report:
        from hvd_detect.evaluation.report.page import Report

        report = Report(arguments.report)
        # A results file has no history of its training.
        extras = extras._replace(add_to_report=partial(report.add, str(arguments.results), []))
    limit = overrides.get("scoring.limit")
    if not limit and (limit_of_model := overrides.get("model.detections.limit")):
        limit = max(limit_of_model, COCO_LIMIT)
    scores = score_results(
        arguments.results, arguments.data, limit, extras, overrides, arguments.split
    )
    console.say(json.dumps(scores) if arguments.json else score_table(scores))
    if report:
        report.write()


def _show_model(arguments: argparse.Namespace, run: Path, record: dict[str, Any]) -> None:
    """Prints one model's scores. Among several models, each is named by its run."""
    from hvd_detect.evaluation.tables import headline, score_table

    is_one_of_several = len(arguments.runs) > 1
    if arguments.json:
        if is_one_of_several:
            record = {"run": str(run)} | record
        console.say(json.dumps(record))
        return
    if not record.get("step"):
        model = str(run)
    elif is_one_of_several:
        model = f"{run}, step {record['step']}"
    else:
        model = f"step {record['step']}"
    title = f"{model} on {record['data']}"
    if arguments.watch:
        console.say(f"{title}: {headline(record)}")
    else:
        console.say(f"{title}\n{score_table(record)}")
    if is_one_of_several:
        console.say()


if __name__ == "__main__":
    run_command(main)
