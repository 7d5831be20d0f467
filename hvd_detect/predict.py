"""Run a model on images and videos, and write detections.json and a drawn copy of each:

  hvd_detect predict RUN photos/ clip.mp4 --output found
  hvd_detect predict RUN aerial/ --tile 640 --output found
  hvd_detect predict RUN photos/ --output found data.size=960
  hvd_detect predict model.onnx photos/ --output found
  hvd_detect predict pretrained:detr_r50 photos/ --labels coco --output found

Under horovodrun, the ranks share the images and the frames.
"""

from pathlib import Path

from hvd_detect.cli.command import Parser, is_setting, run_command
from hvd_detect.cli.opening import open_model, prepare_to_open
from hvd_detect.config.loading import parse_adjustments
from hvd_detect.distributed.startup import start_world


def parser() -> Parser:
    arguments = Parser("predict", __doc__)
    arguments.add_run()
    add = arguments.add_argument
    add(
        "inputs",
        nargs="+",
        metavar="IMAGE|VIDEO|FOLDER|key=value",
        help="what to predict on; a folder is searched to any depth, and key=value is a setting",
    )
    add("--output", required=True, metavar="DIR", type=Path, help="the folder for the results")
    arguments.add_threshold("for pictures, videos and labels")
    arguments.add_tile()
    add("--nms-across-classes", action="store_true", help="give each object only its best class")
    add("--labels", choices=["coco", "yolo"], help="also write a dataset, to correct and train on")
    add("--keep", metavar="N", type=int, help="draft only the N images most worth labelling")
    add("--no-pictures", action="store_true", help="draw neither pictures nor videos")
    add(
        "--set",
        action="append",
        default=[],
        metavar="key=value",
        help="change a setting of the model, such as data.size=640",
    )
    return arguments


def main() -> None:
    arguments = parser().parse_intermixed_args()
    inputs = [word for word in arguments.inputs if not is_setting(word)]
    if not inputs:
        parser().error("name an image, a video or a folder to predict on.")
    if arguments.keep is not None and (arguments.keep < 1 or not arguments.labels):
        parser().error("--keep takes a number from 1, and goes with --labels.")
    settings = [*filter(is_setting, arguments.inputs), *arguments.set, *arguments.tile]
    if arguments.nms_across_classes:
        settings.append("model.detections.across_classes=true")
    overrides = parse_adjustments(settings)
    prepare_to_open([arguments.run])
    world = start_world()
    from hvd_detect.inference.predicting import Job, predict_all  # imports TensorFlow

    job = Job(
        run=arguments.run,
        inputs=inputs,
        output=arguments.output.expanduser(),
        threshold=arguments.threshold,
        best=arguments.best,
        overrides=overrides,
        pictures=not arguments.no_pictures,
        labels=arguments.labels,
        keep=arguments.keep,
    )
    predict_all(job, world, open_model)


if __name__ == "__main__":
    run_command(main)
