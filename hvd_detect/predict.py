"""Run a model on images and videos, and write detections.json and a drawn copy of each:

  python -m hvd_detect.predict RUN photos/ clip.mp4 --output found
  python -m hvd_detect.predict RUN aerial/ --tile 640 --output found
  python -m hvd_detect.predict model.onnx photos/ --output found
  python -m hvd_detect.predict pretrained:detr_r50 photos/ --labels coco --output found

Under horovodrun, the ranks share the images and the frames.
"""

from pathlib import Path

from hvd_detect.cli.command import Parser, run_command
from hvd_detect.cli.entry import model_at
from hvd_detect.config.loading import parse_adjustments
from hvd_detect.distributed.startup import start_world
from hvd_detect.system.quiet_tensorflow import prepare_for_saved_models


def parser() -> Parser:
    arguments = Parser("predict", __doc__)
    arguments.add_run()
    add = arguments.add_argument
    meaning = "folders are searched to any depth"
    add("inputs", nargs="+", metavar="IMAGE|VIDEO|FOLDER", help=meaning)
    add("--output", required=True, metavar="DIR", type=Path, help="where the results go")
    arguments.add_threshold("for pictures, videos and labels")
    arguments.add_tile()
    add("--nms-across-classes", action="store_true", help="an object gets only its best class")
    add("--labels", choices=["coco", "yolo"], help="also write a dataset, to correct and train on")
    add("--no-pictures", action="store_true", help="draw neither pictures nor videos")
    add("--set", action="append", default=[], metavar="key=value", help="such as data.size=640")
    return arguments


def main() -> None:
    arguments = parser().parse_intermixed_args()
    across = ["model.detections.across_classes=true"] if arguments.nms_across_classes else []
    overrides = parse_adjustments(arguments.set + arguments.tile + across)
    if (arguments.run / "saved_model.pb").exists():
        prepare_for_saved_models()
    world = start_world()
    from hvd_detect.inference.predicting import Job, predict_all
    from hvd_detect.serving.exported import Exported  # imports TensorFlow

    run = world.from_chief(
        lambda: arguments.run if Exported.at(arguments.run) else model_at(arguments.run),
        "fetching the weights",
    )
    job = Job(
        run,
        arguments.inputs,
        arguments.output.expanduser(),
        arguments.threshold,
        arguments.best,
        overrides,
        not arguments.no_pictures,
        arguments.labels,
    )
    predict_all(job, world)


if __name__ == "__main__":
    run_command(main)
