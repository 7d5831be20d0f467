"""Run a trained model on images, and write detections.json and a drawn copy of each:

  python -m hvd_detect.predict RUN photos/ extra.jpg --output found
  python -m hvd_detect.predict pretrained:detr_r50 photos/ --output found

Under horovodrun, the ranks share the images.
"""

from pathlib import Path

from hvd_detect.command import Parser, run_command
from hvd_detect.config.loading import parse_adjustments
from hvd_detect.distributed.startup import start_world
from hvd_detect.entry import model_at


def parser() -> Parser:
    arguments = Parser("predict", __doc__)
    arguments.add_run()
    add = arguments.add_argument
    add("images", nargs="+", metavar="IMAGE|FOLDER", help="folders are searched to any depth")
    add("--output", required=True, metavar="DIR", type=Path, help="where the results go")
    add("--threshold", type=float, default=0.4, help="least score that is drawn (default: 0.4)")
    add("--no-pictures", action="store_true", help="write only detections.json")
    add("--set", action="append", default=[], metavar="key=value", help="such as data.size=640")
    return arguments


def main() -> None:
    arguments = parser().parse_intermixed_args()
    if not 0 <= arguments.threshold <= 1:
        parser().error("--threshold takes a score from 0 to 1.")
    overrides, world = parse_adjustments(arguments.set), start_world()
    from hvd_detect.serving.predicting import Job, predict_images  # imports TensorFlow

    threshold = None if arguments.no_pictures else arguments.threshold
    output = arguments.output.expanduser()
    run = world.from_chief(lambda: model_at(arguments.run), "fetching the weights")
    predict_images(Job(run, arguments.images, output, threshold, arguments.best, overrides), world)


if __name__ == "__main__":
    run_command(main)
