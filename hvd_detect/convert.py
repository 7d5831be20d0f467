"""Write a dataset, with all its splits, as COCO or as the Object Detection API's TFRecords:

  python -m hvd_detect.convert FOLDER --to tfrecord --output records

Training needs no conversion; this is for other tools, and for storage that prefers large files.
"""

from pathlib import Path

from hvd_detect.command import Parser, run_command


def parser() -> Parser:
    arguments = Parser("convert", __doc__)
    arguments.add_dataset()
    add = arguments.add_argument
    add("--to", required=True, choices=["coco", "tfrecord"], help="the format to write")
    add("--output", required=True, metavar="DIR", type=Path, help="a new or empty folder")
    add(
        "--shards",
        metavar="N",
        type=int,
        help="record files per split (default: 1 per 1000 images)",
    )
    return arguments


def main() -> None:
    arguments = parser().parse_intermixed_args()
    if arguments.shards is not None and (arguments.shards < 1 or arguments.to != "tfrecord"):
        parser().error("--shards takes a number from 1, and goes with --to tfrecord.")
    from hvd_detect.data.conversion import convert  # late, so that --help is quick

    convert(
        Parser.dataset(arguments), arguments.to, arguments.output.expanduser(), arguments.shards
    )


if __name__ == "__main__":
    run_command(main)
