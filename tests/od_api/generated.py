"""Weights that follow from a tensor's name, and the cases in references/ that are made of them."""

import re
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

REFERENCES = Path(__file__).with_name("references")
CLASSES = 3


class Case(NamedTuple):
    config: str  # among the official ones
    side: int = 160
    graph: str = ""  # a published folder, whose model.ckpt.meta computes in place of the API's code
    edit: str = ""  # merged into the config


_SEPARABLE_EXTRAS = "model { ssd { feature_extractor { use_depthwise: true } box_predictor {"
_SEPARABLE_EXTRAS += "convolutional_box_predictor { kernel_size: 3 } } } }"
CASES = {
    "published_mobilenet_v1": Case(
        "tf1/ssd_mobilenet_v1_coco", 300, "ssd_mobilenet_v1_coco_2018_01_28"
    ),
    "published_mobilenet_v2": Case(
        "tf1/ssd_mobilenet_v2_coco", 300, "ssd_mobilenet_v2_coco_2018_03_29", _SEPARABLE_EXTRAS
    ),
    "ssd_inception_v2": Case("tf1/ssd_inception_v2_coco"),
    "ssdlite_mobilenet_v2": Case("tf1/ssdlite_mobilenet_v2_coco"),
    "ssd_mobilenet_v1_fpn": Case(
        "tf1/ssd_mobilenet_v1_fpn_shared_box_predictor_640x640_coco14_sync", 256
    ),
    "ssd_pooling": Case("tf1/ssd_mobilenet_v1_ppn_shared_box_predictor_300x300_coco14_sync"),
    **{
        f"mobiledet_{chip}": Case(f"tf1/ssdlite_mobiledet_{chip}_320x320_coco_sync_4x4")
        for chip in ("cpu", "dsp", "edgetpu", "gpu")
    },
    "mobilenet_edgetpu": Case("tf1/ssdlite_mobilenet_edgetpu_320x320_coco"),
    "mask_rcnn_inception_v2": Case("tf1/mask_rcnn_inception_v2_coco"),
    "mask_rcnn_resnet50_atrous": Case("tf1/mask_rcnn_resnet50_atrous_coco"),
    "mask_rcnn_inception_resnet_atrous": Case("tf1/mask_rcnn_inception_resnet_v2_atrous_coco"),
    "faster_rcnn_resnet50": Case("tf1/faster_rcnn_resnet50_coco"),
    "faster_rcnn_nas": Case("tf1/faster_rcnn_nas_coco"),
    "rfcn": Case("tf1/rfcn_resnet101_coco"),
    "efficientdet_d0": Case("tf2/ssd_efficientdet_d0_512x512_coco17_tpu-8", 256),
    "efficientdet_d1": Case("tf2/ssd_efficientdet_d1_640x640_coco17_tpu-8", 256),
    "centernet_resnet50_keypoints": Case(
        "tf2/centernet_resnet50_v1_fpn_512x512_kpts_coco17_tpu-8", 128
    ),
    "centernet_resnet50_v2": Case("tf2/centernet_resnet50_v2_512x512_kpts_coco17_tpu-8", 128),
    "centernet_hourglass": Case("tf2/centernet_hourglass104_512x512_coco17_tpu-8", 128),
    "centernet_mobilenet_v2": Case(
        "tf2/centernet_resnet101_v1_fpn_512x512_coco17_tpu-8",
        128,
        edit="model { center_net { use_depthwise: true feature_extractor { "
        'type: "mobilenet_v2_fpn" use_separable_conv: true } } }',
    ),
}
# Fractions, y first. The second stage is given these, since rounding may reorder its proposals.
REGIONS = np.array([[0.1, 0.2, 0.7, 0.9], [0.4, 0.05, 0.95, 0.5]], np.float32)


def edits(case):
    """Text to merge into the config: square images of the case's side, and few classes."""
    kind = (
        "center_net"
        if "centernet" in case.config
        else "ssd"
        if "/ssd" in case.config
        else "faster_rcnn"
    )
    resizer = (
        f"image_resizer {{ fixed_shape_resizer {{ height: {case.side} width: {case.side} }} }}"
    )
    classes = "" if case.graph else f"num_classes: {CLASSES}"
    return f"model {{ {kind} {{ {resizer} {classes} }} }} {case.edit}"


def image(side):
    random = np.random.RandomState(0)
    patches = random.randint(0, 200, (8, 8, 3)).repeat(side // 8 + 1, 0).repeat(side // 8 + 1, 1)
    return (patches[:side, :side] + random.randint(0, 56, (side, side, 3))).astype(np.uint8)


def value_of(case, name, shape):
    """Sized so that what an image brings neither dies out nor explodes in a deep network."""
    noise = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32) * 2 - 1
    kind = name.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE").rpartition("/")[2]
    if "combine_weights" in name:
        return 1 + noise / 2
    # CenterNet's boxes are not empty, and its best are of the class that has keypoints.
    if head := re.search(r"(Sscale|object_center)/./layer_with_weights-1/bias", name):
        return noise / 5 + np.float32(8 if head[1] == "Sscale" else [0, -8, -8])
    if len(shape) < 2:
        return {"gamma": 1, "moving_variance": 1}.get(kind, 0) + noise / 5
    is_depthwise = "depthwise" in kind or (shape[-1] == 1 and shape[0] > 1)
    inputs = np.prod(shape[:2] if is_depthwise else shape[:-1])
    gain = 0.9 if re.search("resnet|hourglass|nas|efficient", case.config) else 1.6
    # A ResNet v1 takes pixels unscaled.
    gain /= 64**2 if tuple(shape) == (7, 7, 3, 64) and "_v2" not in case.config else 1
    return noise * np.float32(np.sqrt(3 * gain / inputs))


def limit_objects(array, most=3000):
    flat = np.ravel(array)
    return flat[np.random.RandomState(0).permutation(len(flat))[:most]]
