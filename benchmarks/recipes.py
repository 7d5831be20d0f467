"""Shows that the shipped configs train, from scratch, on generated data.

horovodrun -np 2 python -m benchmarks.recipes steps|overfit|shapes [NAME ...]

steps: three steps of each config, whose loss must be finite; those over 1,000 px run at 320 px.
overfit: each backbone, on eight small images.
shapes: each form of SSD, on a narrow MobileNet v2.
"""

import contextlib
import gc
import io
import shutil
import sys
import tempfile
import time
from pathlib import Path

from hvd_detect.config.loading import make_config, read_settings, shipped_names
from hvd_detect.data.formats.shapes import generate_shapes
from hvd_detect.data.formats.writers import write_coco
from hvd_detect.data.images import load_picture
from hvd_detect.distributed.startup import start_world
from hvd_detect.models.registry import ghost_group_size
from hvd_detect.system import console
from hvd_detect.training.planning.request import make_request

Trial = tuple[str, str]  # a config, and overrides

_UNSCORED = "train.log_every=1 train.eval_every=0 data.holdout=0"
_OVERFIT = (
    f"{_UNSCORED} train.steps=50 train.global_batch=8 data.size=96 data.short_side=none "
    "model.norm=ghost model.ghost_size=4 optimizer.warmup_steps=5 data.augment.flip=0 "
    "data.augment.scale=[1,1] data.augment.ssd_crop=false data.augment.colour=0"
)
_SMALL_REGIONS = "model.anchors.size=2 model.box_head.samples=8 model.rpn.candidates=300"
_SHAPES = (
    "model.depth_multiplier=0.5 model.ghost_size=4 data.size=192 data.short_side=144 "
    "train.epochs=16 train.batch_per_rank=4 train.log_every=100 train.eval_every=9999 "
    "optimizer.learning_rate=4e-3 data.augment.ssd_crop=false data.augment.scale=[0.9,1.2] "
    "model.pyramid.channels=48 model.pyramid.max_level=5 model.ssd.convolutions=2 "
    "model.ssd.anchor_sizes=[0.22,0.4] model.anchors.size=2 model.anchors.ratios=[1]"
)


def steps_trial(name: str) -> Trial:
    config = make_config(read_settings(name))
    batch = ghost_group_size(config.model)
    size = "data.size=320 data.short_side=none" if config.data.size > 1000 else ""
    return name, f"{_UNSCORED} train.steps=3 train.batch_per_rank={max(batch, 2)} {size}"


def overfit_trial(config: str, backbone: str) -> Trial:
    regions = _SMALL_REGIONS * config.startswith("faster")
    return config, f"{_OVERFIT} {regions} model.backbone={backbone}"


def trials(kind: str) -> dict[str, Trial]:
    if kind == "steps":
        return {name: steps_trial(name) for name in shipped_names() if name != "auto"}
    if kind == "shapes":
        return {
            "classic": ("ssd_mobilenet_v2", _SHAPES),
            "lite": ("ssd_mobilenet_v2", f"{_SHAPES} model.ssd.form=lite"),
            "fpnlite": ("ssd_mobilenet_v2_fpnlite", _SHAPES),
            "fpn": ("ssd_mobilenet_v2_fpnlite", f"{_SHAPES} model.ssd.form=fpn"),
        }
    configs = {
        "mobilenet_v1": "ssd_mobilenet_v2",
        "mobilenet_v3": "ssdlite_mobilenet_v3",
        "mobilenet_v3_small": "ssdlite_mobilenet_v3",
        "inception_v2": "ssd_inception_v2",
        "inception_v3": "ssd_inception_v2",
        "inception_resnet_v2": "ssd_inception_v2",
        "resnet101": "faster_rcnn_resnet101",
        "nasnet_mobile": "faster_rcnn_nasnet",
        "vgg16": "faster_rcnn_vgg16",
    }
    return {backbone: overfit_trial(config, backbone) for backbone, config in configs.items()}


def write_eight_images(folder: Path) -> Path:
    split = generate_shapes("train", 8)
    (folder / "boxes").mkdir()
    write_coco({"train": split}, folder / "boxes")
    for number, example in enumerate(split.examples):
        (own := folder / "classes" / split.classes[example.labels[0]]).mkdir(0o777, True, True)
        load_picture(example).save(own / f"{number}.png")
    return folder


def main(kind: str, names: list[str], scratch: Path) -> None:
    world = start_world()
    from hvd_detect.runs.folder import read_records
    from hvd_detect.training.job import train

    folder, known = world.from_chief(lambda: write_eight_images(scratch)), trials(kind)
    for name in names or known:
        (config, overrides), run, started = known[name], folder / "run", time.monotonic()
        data = folder / ("classes" if config.startswith("classifier") else "boxes")
        settings = ["model.weights=none", "train.precision=float32", *overrides.split()]
        source = "shapes" if kind == "shapes" else str(data)
        with contextlib.redirect_stdout(io.StringIO()):
            train(make_request(config, source, None, str(run), settings), world)
        if world.is_chief:
            records = read_records(run)
            losses = [line["loss"] for line in records if line["kind"] == "train"]
            scores = [
                f"{key} {records[-1][key]:.3f}" for key in records[-1] if key.endswith("AP50")
            ]
            change = f"loss {losses[0]:.3f} to {losses[-1]:.3f} ({losses[-1] / losses[0]:.2f})"
            console.say(
                " ".join([f"{name:32}", change, *scores, f"{time.monotonic() - started:.0f} s"])
            )
            shutil.rmtree(run)
        gc.collect()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1], sys.argv[2:], Path(temporary))
