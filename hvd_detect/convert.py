"""Write a dataset, with all its splits, as COCO or as the Object Detection API's TFRecords:

  python -m hvd_detect.convert FOLDER --to tfrecord --output records

Training needs no conversion; this is for other tools, and for storage that prefers large files.
It also writes a pipeline config as one of ours, with a report on each of its fields:

  python -m hvd_detect.convert pipeline.config --to yaml --output translated
"""

from pathlib import Path

from hvd_detect.cli.command import Parser, run_command
from hvd_detect.config.loading import parse_overrides
from hvd_detect.data.formats.reading import READING_KEYS
from hvd_detect.od_api.flags import is_pipeline


def parser() -> Parser:
    arguments = Parser("convert", __doc__)
    arguments.add_dataset()
    add = arguments.add_argument
    add("--to", required=True, choices=["coco", "tfrecord", "yaml"], help="the format to write")
    add("--output", required=True, metavar="DIR", type=Path, help="a new or empty folder")
    add(
        "--shards",
        metavar="N",
        type=int,
        help="the number of record files for each split (default: 1 per 1000 images)",
    )
    add(
        "overrides",
        nargs="*",
        metavar="key=value",
        help="settings for reading the dataset, such as data.format=csv",
    )
    return arguments


def main() -> None:
    arguments = parser().parse_intermixed_args()
    if arguments.shards is not None and (arguments.shards < 1 or arguments.to != "tfrecord"):
        parser().error("--shards takes a number from 1, and goes with --to tfrecord.")
    if is_pipeline(arguments.data) and arguments.to != "yaml":
        parser().error("a pipeline config goes with --to yaml.")
    other_keys = sorted(parse_overrides(arguments.overrides).keys() - READING_KEYS)
    if other_keys:
        parser().error(f"{other_keys[0]} has no effect here. These have: {', '.join(READING_KEYS)}")
    # The imports are late so that --help is quick.
    from hvd_detect.cli.old_jobs.conversion import convert_pipeline
    from hvd_detect.data.conversion import convert

    data = Parser.dataset(arguments)
    output = arguments.output.expanduser()
    if arguments.to == "yaml":
        convert_pipeline(Path(arguments.data).expanduser(), output)
    else:
        convert(data, arguments.to, output, arguments.shards)


if __name__ == "__main__":
    run_command(main)
