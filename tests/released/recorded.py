"""The commands with which releases stored the runs in this folder, and the data that they read."""

import json
from pathlib import Path
from typing import NamedTuple

from hvd_detect.config.schema import DataConfig
from hvd_detect.data.conversion import convert
from tests.od_api.pipelines import pipeline_text, saved
from tests.sample_data import write_class_folders, write_coco, write_json

HERE = Path(__file__).parent
NARROW = {"model.weights": "none", "model.backbone_width": 8, "model.pyramid.channels": 8}
BRIEF = {"train.steps": 3, "train.log_every": 1, "train.checkpoint_every": 2, "train.eval_every": 0}
PLAIN = {"data.size": 192, "data.augment.scale": [1, 1], "data.augment.colour": 0}
FROZEN = {"model.frozen_stages": 5, **NARROW, **BRIEF}
REGIONS = {"model.box_head.width": 8, "model.box_head.samples": 16}
FLOAT32 = {"train.precision": "float32", "data.size": 96}
STATEFUL = {"model.norm": "ghost", "model.ghost_size": 2, "optimizer.ema_decay": 0.9}
OWN_NETWORK = "tests.released.own_network"
OWN_BACKBONE = {"model.backbone": f"{OWN_NETWORK}:build", "model.backbone_width": 64}
OWN = NARROW | BRIEF | FLOAT32 | OWN_BACKBONE | {"model.retinanet.convolutions": 1}
SMALL_MASKS = FROZEN | REGIONS | PLAIN | {"model.mask_head.samples": 4}
THIN = {"model.gfl.convolutions": 1}
TRANSLATED = {key: value for key, value in BRIEF.items() if key != "train.steps"}
TRANSLATED |= {"train.precision": "float32", "model.frozen_stages": 5}
# The first release approximated this option by another setting than today's.
BRIGHTNESS = "data_augmentation_options { random_adjust_brightness {} }"


class Recorded(NamedTuple):
    commit: str
    config: str
    data: str
    settings: dict


RUNS = {
    "mask_rcnn": Recorded("1a97a48", "mask_rcnn_r18_small", "shapes", SMALL_MASKS),
    "faster_rcnn": Recorded(
        "7335e8c", "faster_rcnn_r18_small", "shapes", FROZEN | REGIONS | FLOAT32
    ),
    "retinanet": Recorded("7335e8c", "retinanet_r18_small", "shapes", OWN),
    "ssd": Recorded("7335e8c", "ssd_r18_small", "shapes", FROZEN | FLOAT32 | STATEFUL),
    "classifier": Recorded(
        "7335e8c", "classifier_r18_small", "classes", FROZEN | FLOAT32 | {"data.holdout": 0}
    ),
    "holdout_by_id": Recorded("7335e8c", "retinanet_r18_small", "unsplit", FROZEN | FLOAT32),
    "approximated_pipeline": Recorded("7335e8c", "pipeline.config", "records", TRANSLATED),
    "auto_small": Recorded("2a26ad9", "auto_small", "unsplit", FROZEN | FLOAT32 | THIN),
    "pipeline": Recorded("2a26ad9", "pipeline.config", "records", TRANSLATED),
}


def write_inputs(name, folder, steps=3):
    """Writes what that run read. Returns its config, and its data unless the config names that."""
    run = RUNS[name]
    if run.data == "shapes":
        return run.config, "shapes"
    if run.data == "classes":
        write_class_folders(folder / "classes", 24)
        return run.config, folder / "classes"
    if run.data == "unsplit":
        _write_unsplit(folder / "unsplit")
        return run.config, folder / "unsplit"
    for split, count in (("train", 20), ("val", 3)):
        write_coco(folder / "coco" / split, [(48, 64)] * count)
    convert(DataConfig(path=str(folder / "coco")), "tfrecord", folder / "records")
    return saved(folder, pipeline_text(folder / "records", steps=steps, more=BRIGHTNESS)), []


def _write_unsplit(folder):
    """The ids differ from the files' names, so that a holdout by id is not one by name."""
    file = write_coco(folder, [(48, 64)] * 40)
    content = json.loads(file.read_text())
    for image in content["images"]:
        image["id"] += 100
    for annotation in content["annotations"]:
        annotation["image_id"] += 100
    write_json(file, content)
