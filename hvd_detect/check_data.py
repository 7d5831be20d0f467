"""Read every annotation and image of a dataset, count them, and list each problem:

  python -m hvd_detect.check_data FOLDER --report report.html

A warning is something mended, or worth a look. An error would stop train, and gives status 2.
"""

import json
from pathlib import Path

from hvd_detect import console
from hvd_detect.command import Parser, run_command
from hvd_detect.errors import InputError


def parser() -> Parser:
    arguments = Parser("check_data", __doc__)
    arguments.add_dataset()
    add = arguments.add_argument
    add("--json", action="store_true", help="print one JSON object")
    add("--report", metavar="FILE.html", type=Path, help="write a page with counts and pictures")
    return arguments


def main() -> None:
    arguments = parser().parse_intermixed_args()
    if arguments.report and arguments.report.suffix.lower() not in (".html", ".htm"):
        parser().error(f"--report {arguments.report} must end in .html.")
    # The imports are late so that --help is quick.
    from hvd_detect.data.checks.survey import survey
    from hvd_detect.serving.data_report import write_report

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
        write_report(found, arguments.report)
    if errors:
        raise InputError("\n".join(map(str, errors)))


if __name__ == "__main__":
    run_command(main)
