"""Read every annotation and image of a dataset, count them, and list each problem:

  python -m hvd_detect.check_data FOLDER --report report.html
  python -m hvd_detect.check_data FOLDER --report report.html --config auto_small

A warning is something mended, or worth a look. An error would stop train, and gives status 2.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hvd_detect.cli.command import Parser, run_command
from hvd_detect.cli.entry import request_for
from hvd_detect.config.loading import Settings, parse_overrides
from hvd_detect.data.formats.reading import READING_KEYS
from hvd_detect.errors import InputError
from hvd_detect.system import console
from hvd_detect.system.quiet_tensorflow import tensorflow

if TYPE_CHECKING:
    from PIL.Image import Image


def parser() -> Parser:
    arguments = Parser("check_data", __doc__)
    arguments.add_dataset()
    add = arguments.add_argument
    add("--json", action="store_true", help="print one JSON object")
    add("--report", metavar="FILE.html", type=Path, help="write a page with counts and pictures")
    add("--config", metavar="NAME|FILE", help="the report also shows this config's augmentation")
    add(
        "overrides",
        nargs="*",
        metavar="key=value",
        help="such as data.format=csv or data.augment.mosaic=1",
    )
    return arguments


def main() -> None:
    arguments = parser().parse_intermixed_args()
    if arguments.report and arguments.report.suffix.lower() not in (".html", ".htm"):
        parser().error(f"--report {arguments.report} must end in .html.")
    settings = _training_settings(arguments)
    # The imports are late so that --help is quick.
    from hvd_detect.data.checks.survey import survey
    from hvd_detect.diagnostics.data_report import refuse_other_page, write_report

    if arguments.report:
        refuse_other_page(arguments.report)
    found = survey(Parser.dataset(arguments))
    errors, count = found.errors, len(found.problems)
    tally = f"errors: {len(errors)}, warnings: {count - len(errors)}"
    if arguments.json:
        console.say(json.dumps(found.as_json()))
    elif found.splits:
        console.say(f"{found.path}: {found.format}, classes: {len(found.classes)}\n")
        console.say(f"{found.as_table()}\n")
        for problem in found.problems[len(errors) :]:
            console.say(f"warning: {problem}")
        console.say(tally if count else "No problem was found.")
    if arguments.report:
        write_report(
            found,
            arguments.report,
            _previews(settings, bool(arguments.config)) if settings and not errors else [],
        )
    if errors:
        raise InputError("\n".join(map(str, errors)))


def _training_settings(arguments: argparse.Namespace) -> Settings | None:
    """What `train` would make of the same config and overrides, if there are any."""
    if not (arguments.config or parse_overrides(arguments.overrides).keys() - READING_KEYS):
        return None
    if not arguments.report or arguments.json:
        parser().error("--config and its settings go with --report, and not with --json.")
    request = request_for(
        arguments.config, arguments.data, arguments.val, None, arguments.overrides
    )
    label_map = {"data.label_map": arguments.label_map} if arguments.label_map else {}
    return request.settings | label_map


def _previews(settings: Settings, has_config: bool) -> Sequence[tuple[str, "Image"]]:
    tensorflow()
    from hvd_detect.diagnostics.preview import preview
    from hvd_detect.training.planning.default_config import default_config

    if not has_config:
        settings = default_config(settings).settings | settings
    return preview(settings)


if __name__ == "__main__":
    run_command(main)
