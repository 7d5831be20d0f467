"""The COCO-trained detectors that `pretrained:NAME` names, and where each is published."""

from pathlib import Path
from typing import NamedTuple

from hvd_detect.errors import InputError, suggestion
from hvd_detect.weights.downloads import from_hub, from_url

PREFIX = "pretrained:"


class Entry(NamedTuple):
    origin: str  # a model on Hugging Face, or a URL
    ap: float  # on COCO, as published
    licence: str = "Apache 2.0"
    checksum: str = ""  # the start of a URL's SHA-256


def _torchvision(file: str, checksum: str, ap: float) -> Entry:
    url = f"https://download.pytorch.org/models/{file}_resnet50_fpn_coco-{checksum}.pth"
    return Entry(url, ap, "BSD 3-clause", checksum)


def _zoo(name: str, ap: float) -> Entry:
    folder = "https://storage.googleapis.com/download.tensorflow.org/models/object_detection/tf2"
    device = "gpu" if name.endswith("800x1333") else "tpu"
    return Entry(f"{folder}/20200711/{name}_coco17_{device}-8.tar.gz", ap)


_ZOO = {
    "ssd_mobilenet_v1_fpn_640x640": 29.1,
    "ssd_mobilenet_v2_320x320": 20.2,
    "ssd_mobilenet_v2_fpnlite_320x320": 22.2,
    "ssd_mobilenet_v2_fpnlite_640x640": 28.2,
    "ssd_resnet50_v1_fpn_640x640": 34.3,
    "ssd_resnet50_v1_fpn_1024x1024": 38.3,
    "ssd_resnet101_v1_fpn_640x640": 35.6,
    "ssd_resnet101_v1_fpn_1024x1024": 39.5,
    "ssd_resnet152_v1_fpn_640x640": 35.4,
    "ssd_resnet152_v1_fpn_1024x1024": 39.6,
    "faster_rcnn_resnet50_v1_640x640": 29.3,
    "faster_rcnn_resnet50_v1_1024x1024": 31.0,
    "faster_rcnn_resnet50_v1_800x1333": 31.6,
    "faster_rcnn_resnet101_v1_640x640": 31.8,
    "faster_rcnn_resnet101_v1_1024x1024": 37.1,
    "faster_rcnn_resnet101_v1_800x1333": 36.6,
    "faster_rcnn_resnet152_v1_640x640": 32.4,
    "faster_rcnn_resnet152_v1_1024x1024": 37.6,
    "faster_rcnn_resnet152_v1_800x1333": 37.4,
}
CATALOGUE = {
    "dfine_n": Entry("ustc-community/dfine-nano-coco", 42.8),
    "dfine_s": Entry("ustc-community/dfine-small-coco", 48.5),
    "dfine_m": Entry("ustc-community/dfine-medium-coco", 52.3),
    "dfine_l": Entry("ustc-community/dfine-large-coco", 54.0),
    "dfine_x": Entry("ustc-community/dfine-xlarge-coco", 55.8),
    "detr_r50": Entry("facebook/detr-resnet-50", 42.0),
    "retinanet_r50": _torchvision("retinanet", "eeacb38b", 36.4),
    "faster_rcnn_r50": _torchvision("fasterrcnn", "258fb6c6", 37.0),
    "mask_rcnn_r50": _torchvision("maskrcnn", "bf2d0c1e", 37.9),
} | {name: _zoo(name, ap) for name, ap in _ZOO.items()}


def fetch(name: str) -> Path:
    """The published file or folder of `pretrained:NAME`, in the cache."""
    name = name.removeprefix(PREFIX)
    if name not in CATALOGUE:
        raise InputError(
            f'no pretrained detector is named "{name}".{suggestion(name, CATALOGUE)}\n'
            f"There are: {', '.join(CATALOGUE)}"
        )
    entry = CATALOGUE[name]
    if "://" in entry.origin:
        return from_url(entry.origin, PREFIX + name, entry.checksum)
    from_hub(entry.origin, "config.json", PREFIX + name)
    return from_hub(entry.origin, "model.safetensors", PREFIX + name).parent
