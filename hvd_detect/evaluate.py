"""Score a run, an exported model or a results file, and say where it fails:

  python -m hvd_detect.evaluate RUN [--data PATH] [--report FILE.html]
  python -m hvd_detect.evaluate RUN OTHER_RUN --report FILE.html
  python -m hvd_detect.evaluate RUN --watch
  python -m hvd_detect.evaluate model.onnx --data PATH
  python -m hvd_detect.evaluate pretrained:detr_r50 --data PATH
  python -m hvd_detect.evaluate --results FILE --data FILE

Under horovodrun, the ranks share the images.
"""

import argparse
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hvd_detect.cli.command import Parser, run_command
from hvd_detect.cli.entry import model_at
from hvd_detect.config.loading import Settings, parse_adjustments
from hvd_detect.distributed.launch import read_launch
from hvd_detect.distributed.startup import start_world
from hvd_detect.errors import InputError
from hvd_detect.system import console
from hvd_detect.system.quiet_tensorflow import prepare_for_saved_models

if TYPE_CHECKING:
    from hvd_detect.evaluation.extras import Extras


def parser() -> Parser:
    arguments = Parser("evaluate", __doc__)
    add = arguments.add_argument
    meaning = "runs, checkpoints, exports or pretrained:NAME; settings such as data.size=640"
    add("words", nargs="*", metavar="RUN|key=value", help=meaning)
    add("--data", metavar="PATH", action="append", help="to score on, in place of the run's own")
    add("--results", metavar="FILE", type=Path, help="score COCO results or a detections.json")
    add("--best", action="store_true", help="the run's best checkpoint instead of its last")
    add("--voc", action="store_true", help="also Pascal VOC's mAP")
    add("--plots", metavar="DIR", type=Path, help="draw precision-recall curves and confusions")
    add("--report", metavar="FILE.html", type=Path, help="write a page that shows the errors")
    arguments.add_threshold("for the plots and the report")
    arguments.add_tile()
    add("--watch", action="store_true", help="score each new checkpoint until the run ends")
    add("--patience", metavar="SECONDS", type=float, default=7200, help="longest wait for one")
    add("--json", action="store_true", help="print one JSON object for each model")
    arguments.add_allow_import()
    return arguments


def read_arguments(words: Sequence[str] | None) -> argparse.Namespace:
    arguments = parser().parse_intermixed_args(words)
    # A sweep names its folders so: runs/rate=0.1.
    runs = [x for x in arguments.words if "=" not in x or Path(x).expanduser().exists()]
    arguments.overrides = [x for x in arguments.words if x not in runs] + arguments.tile
    arguments.runs = [Path(x).expanduser() for x in dict.fromkeys(runs)]
    is_several, is_pretrained = len(arguments.runs) > 1, "pretrained:" in "".join(runs)
    mistakes = {
        "evaluate scores one --data at a time. Run it once for each.": (
            len(set(arguments.data or ())) > 1
        ),
        "give either a RUN, or --results FILE with --data FILE.": (
            bool(runs) == bool(arguments.results) or not (runs or arguments.data)
        ),
        "--watch follows one run in training, without --best, --results or --report.": (
            arguments.watch
            and any(
                [arguments.best, arguments.results, arguments.report, is_several, is_pretrained]
            )
        ),
        "--plots draws one model. To compare several, use --report.": arguments.plots
        and is_several,
        "--tile is for a model. For --results, give it to predict.": arguments.tile and not runs,
    }
    for message, is_made in mistakes.items():
        if is_made:
            parser().error(message)
    arguments.data = arguments.data[0] if arguments.data else None
    arguments.report = arguments.report and arguments.report.expanduser()
    return arguments


def main(words: Sequence[str] | None = None) -> None:
    arguments = read_arguments(words)
    overrides = parse_adjustments(arguments.overrides)
    # The imports are late so that --help is quick, and so that TensorFlow starts as we set it up.
    from hvd_detect.evaluation.extras import Extras

    extras = Extras(arguments.voc, arguments.plots, arguments.threshold)
    if arguments.runs:
        is_chief = _score_models(arguments, overrides, extras)
    elif is_chief := read_launch().rank == 0:
        _score_results(arguments, overrides, extras)
    if is_chief and arguments.report and not arguments.json:
        console.say(f"\nreport  {arguments.report}")


def _show(arguments: argparse.Namespace, run: Path | None, record: dict[str, Any]) -> None:
    from hvd_detect.evaluation.tables import headline, score_table

    step = f"step {record['step']}" if record.get("step") else ""
    model = f"{run}, {step}" if step and len(arguments.runs) > 1 else step or run
    title = f"{model} on {record['data']}" if run else ""
    text = f"{title}: {headline(record)}" if arguments.watch else f"{title}\n{score_table(record)}"
    if len(arguments.runs) > 1:
        record, text = {"run": str(run)} | record, f"{text}\n"
    console.say(json.dumps(record) if arguments.json else text.lstrip("\n"))


def _score_results(arguments: argparse.Namespace, overrides: Settings, extras: "Extras") -> None:
    from hvd_detect.evaluation.metrics.coco import COCO_LIMIT
    from hvd_detect.evaluation.results_file import score_results

    report = None
    if arguments.report:
        from hvd_detect.evaluation.report.page import Report

        report = Report(arguments.report)
        extras = extras._replace(add_to_report=partial(report.add, str(arguments.results), []))
    of_model = overrides.get("model.detections.limit")
    limit = overrides.get("scoring.limit") or (of_model and max(of_model, COCO_LIMIT))
    scores = score_results(arguments.results, arguments.data, limit, extras, overrides)
    _show(arguments, None, scores)
    if report:
        report.write()


def _score_models(arguments: argparse.Namespace, overrides: Settings, extras: "Extras") -> bool:
    """Returns whether this is rank 0."""
    runs, data = arguments.runs, arguments.data
    if any((run / "saved_model.pb").exists() for run in runs):
        prepare_for_saved_models()
    world = start_world()
    from hvd_detect.evaluation.scoring import Scoring, score_all
    from hvd_detect.evaluation.tables import comparison
    from hvd_detect.evaluation.watching import watch
    from hvd_detect.serving.exported import Exported

    if arguments.watch:
        if world.from_chief(lambda: Exported.at(runs[0])):
            raise InputError(f"{runs[0]} is exported, so --watch does not apply.")
        show = partial(_show, arguments, runs[0])
        watch(runs[0], data, overrides, extras, arguments.patience, world, show)
        return world.is_chief
    job, records = Scoring(runs, data, arguments.best, overrides, extras, arguments.report), {}
    for run, record in zip(runs, score_all(job, model_at, world), strict=True):
        records[str(run)] = record
        if world.is_chief:
            _show(arguments, run, record)
    if world.is_chief and len(runs) > 1:
        if len({each["val_checksum"] for each in records.values()}) > 1:
            console.warn("these models were scored on different data. Give them one with --data.")
        if not arguments.json:
            console.say(comparison(records))
    return world.is_chief


if __name__ == "__main__":
    run_command(main)
