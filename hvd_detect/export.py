"""Write a trained model as a file for an application, and check it against the checkpoint:

python -m hvd_detect.export RUN --format saved_model --output served
python -m hvd_detect.export RUN --format litert --int8 --output model.tflite
python -m hvd_detect.export RUN --format onnx --output model.onnx
python -m hvd_detect.export RUN --format onnx --batch 4 --size 480x640 --output static.onnx

It also takes the flags of exporter_main_v2.py.
"""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from hvd_detect.cli.command import Parser, run_command
from hvd_detect.cli.entry import model_at
from hvd_detect.cli.old_jobs.exporter import export_arguments
from hvd_detect.config.loading import parse_adjustments
from hvd_detect.distributed.launch import read_launch
from hvd_detect.distributed.startup import start_world
from hvd_detect.errors import InputError
from hvd_detect.system.quiet_tensorflow import prepare_for_saved_models


def _batch(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _size(text: str) -> tuple[int, int]:
    if not (sides := re.fullmatch(r"([0-9]+)(?:[xX]([0-9]+))?", text)):
        raise argparse.ArgumentTypeError(
            f'takes a height and a width, such as 480x640, not "{text}".'
        )
    return int(sides[1]), int(sides[2] or sides[1])


def parser() -> Parser:
    arguments = Parser("export", __doc__)
    arguments.add_run()
    add = arguments.add_argument
    add("--format", required=True, choices=["saved_model", "litert", "onnx"])
    add("--output", required=True, metavar="PATH", type=Path, help="a new folder or file")
    add("--int8", action="store_true", help="litert: 8 bits, as a quantised run is anyway")
    add("--encoded-input", action="store_true", help="saved_model: take JPEG or PNG by default")
    add("--batch", metavar="N|any", type=_batch, help="onnx: a static graph for so many images")
    add("--size", metavar="HxW", type=_size, help="onnx: a static graph for this height and width")
    add(
        "--no-nms", action="store_true", help="onnx: a static graph that gives raw boxes and scores"
    )
    add("--images", metavar="FOLDER", help="to calibrate and check on (default: the run's data)")
    add("overrides", nargs="*", metavar="key=value", help="such as model.detections.limit=25")
    return arguments


def read_arguments(words: Sequence[str]) -> argparse.Namespace:
    return parser().parse_intermixed_args(export_arguments(words))


def main() -> None:
    arguments = read_arguments(sys.argv[1:])
    overrides = parse_adjustments(arguments.overrides, ("model.",))
    if read_launch().size > 1:
        raise InputError("export is one process's work. Start it without a launcher.")
    # The graph must not depend on this machine's devices.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if arguments.format == "saved_model":
        prepare_for_saved_models()
    start_world()
    from hvd_detect.runs.stored_model import StoredModel
    from hvd_detect.serving.exported import Exported  # imports TensorFlow
    from hvd_detect.serving.exporting import export, static_shape

    trained = StoredModel.read(model_at(arguments.run), arguments.best, overrides)
    target = Exported(arguments.format, arguments.output.expanduser().absolute())
    static = static_shape(trained.state, arguments.batch, arguments.size, not arguments.no_nms)
    export(trained, target, arguments.images, arguments.int8, arguments.encoded_input, static)


if __name__ == "__main__":
    run_command(main)
