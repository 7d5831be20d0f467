"""Writes torchvision_losses.json: the loss terms of torchvision's detectors on generated weights.

Run it in a venv with torchvision. Two of its choices are set to detectron2's, which we follow:
RoIAlign has half-pixel centres, and the two-stage box losses are L1. The samples are large enough
to hold every candidate, so nothing is random.
"""

import json
import re
import zlib
from functools import partial
from pathlib import Path

import numpy as np

LOSSES = Path(__file__).with_name("torchvision_losses.json")
HEIGHT, WIDTH, CHANNELS, CLASSES, PROPOSALS = 128, 256, 16, 3, 200
# Their sides are whole pixels at these ratios, which torchvision's rounding leaves alone.
ANCHOR_SIZE, RATIOS = 4, (0.25, 1.0, 4.0)
BOXES = [[11, 7, 45, 43], [60, 21, 190, 119], [171, 5, 243, 27], [201, 60, 219, 123]]
LABELS = [0, 2, 1, 2]

# From torchvision's name of a layer to ours.
_NAMES = {
    r"backbone.body.(?:conv|bn)1": "backbone/stem",
    r"backbone.body.layer(\d).(\d).(?:conv|bn)(\d)": r"backbone/stage\1/block\2/conv\3",
    r"backbone.body.layer(\d).(\d).downsample.\d": r"backbone/stage\1/block\2/shortcut",
    r"backbone.fpn.extra_blocks.p(\d)": r"pyramid/output\1",
    r"head.classification_head.cls_logits": "head/classes",
    r"head.regression_head.bbox_reg": "head/boxes",
    r"rpn.head.conv.0.0": "rpn/conv",
    r"rpn.head.cls_logits": "rpn/objectness",
    r"rpn.head.bbox_pred": "rpn/boxes",
    r"roi_heads.box_head.fc6": "box_head/dense1",
    r"roi_heads.box_head.fc7": "box_head/dense2",
    r"roi_heads.box_predictor.cls_score": "box_head/classes",
    r"roi_heads.box_predictor.bbox_pred": "box_head/boxes",
}
_NORM = {"weight": "scale", "bias": "bias", "running_mean": "mean", "running_var": "variance"}
_TERMS = {"classification": "class", "bbox_regression": "box", "loss_classifier": "class"}
_TERMS |= {"loss_box_reg": "box", "loss_objectness": "rpn_objectness"}
_TERMS |= {"loss_rpn_box_reg": "rpn_box"}


def picture():
    y, x, channel = np.mgrid[:HEIGHT, :WIDTH, :3]
    return (127 + 127 * np.sin(x * y / 900 + x / 7 + channel * 2)).astype(np.uint8)


def generated(name, shape):
    """The value of our tensor of that name. No norm is an identity."""
    noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if name.endswith("kernel"):
        gain = 0.1 if "boxes" in name else 1
        return (noise * gain / np.sqrt(np.prod(shape[:-1]))).astype(np.float32)
    return (name.endswith(("scale", "variance")) + noise / 10).astype(np.float32)


def our_layer(layer, first_level):
    if found := re.fullmatch(r"backbone.fpn.(inner|layer)_blocks.(\d).0", layer):
        kind = "lateral" if found[1] == "inner" else "output"
        return f"pyramid/{kind}{int(found[2]) + first_level}"
    if found := re.fullmatch(r"head.(classification|regression)_head.conv.(\d).0", layer):
        kind = "class" if found[1] == "classification" else "box"
        return f"head/{kind}_tower/conv{int(found[2]) + 1}"
    matches = ((re.fullmatch(theirs, layer), ours) for theirs, ours in _NAMES.items())
    return next(match.expand(ours) for match, ours in matches if match)


def their_tensor(key, shape, first_level):
    layer, _, kind = key.rpartition(".")
    layer = our_layer(layer, first_level)
    if len(shape) == 4:
        return generated(f"{layer}/kernel", (*shape[2:], shape[1], shape[0])).transpose(3, 2, 0, 1)
    name = f"{layer}/{'kernel' if len(shape) == 2 else _NORM[kind]}"
    # Their background is the first class, and has boxes too. Ours is the last, and has none.
    if layer == "box_head/boxes":
        value = generated(name, (*shape[1:], shape[0] - 4)).T
        return np.concatenate([value[:4], value])
    value = generated(name, shape[::-1]).T
    if name == "box_head/dense1/kernel":
        return value.reshape(-1, 7, 7, CHANNELS).transpose(0, 3, 1, 2).reshape(shape)
    return np.roll(value, 1, axis=0) if layer == "box_head/classes" else value


def build_model(name):
    from torchvision import ops
    from torchvision.models import detection, resnet18
    from torchvision.models.detection import anchor_utils, backbone_utils, faster_rcnn

    levels = range(3, 8) if name == "retinanet" else range(2, 7)
    stages = {f"layer{n - 1}": str(n) for n in levels if n <= 5}
    top = ops.feature_pyramid_network.LastLevelP6P7(CHANNELS, CHANNELS)
    backbone = backbone_utils.BackboneWithFPN(
        resnet18(norm_layer=ops.FrozenBatchNorm2d),
        stages,
        [16 << int(n) for n in stages.values()],
        CHANNELS,
        top if name == "retinanet" else None,
    )
    anchors = anchor_utils.AnchorGenerator(
        tuple((ANCHOR_SIZE << n,) for n in levels), (RATIOS,) * len(levels)
    )
    size = {"min_size": HEIGHT, "max_size": WIDTH}
    if name == "retinanet":
        return detection.RetinaNet(backbone, CLASSES, anchor_generator=anchors, **size), levels[0]
    model = detection.FasterRCNN(
        backbone,
        rpn_anchor_generator=anchors,
        rpn_post_nms_top_n_train=PROPOSALS,
        rpn_batch_size_per_image=10**6,
        box_roi_pool=ops.MultiScaleRoIAlign(list(stages.values()), 7, 2),
        box_head=faster_rcnn.TwoMLPHead(CHANNELS * 49, CHANNELS),
        box_predictor=faster_rcnn.FastRCNNPredictor(CHANNELS, CLASSES + 1),
        **size,
    )
    return model, levels[0]


def their_losses(name):
    import torch

    model, first_level = build_model(name)
    model.load_state_dict(
        {
            key: torch.tensor(their_tensor(key, tuple(value.shape), first_level).copy())
            for key, value in model.state_dict().items()
        }
    )
    result = {}
    if name == "faster_rcnn":
        sampler = model.rpn.fg_bg_sampler

        def counting_sampler(labels):
            result["sampled_anchors"] = int((labels[0] >= 0).sum())
            return sampler(labels)

        model.rpn.fg_bg_sampler = counting_sampler
    image = torch.tensor(picture()).permute(2, 0, 1) / 255
    labels = torch.tensor(LABELS) + (name == "faster_rcnn")
    terms = model.train()([image], [{"boxes": torch.tensor(BOXES).float(), "labels": labels}])
    return result | {"terms": {_TERMS[key]: value.item() for key, value in terms.items()}}


if __name__ == "__main__":
    from torch.nn import functional
    from torchvision.ops import poolers

    poolers.roi_align = partial(poolers.roi_align, aligned=True)
    functional.smooth_l1_loss = lambda *pair, beta, **rest: functional.l1_loss(*pair, **rest)
    losses = {name: their_losses(name) for name in ("retinanet", "faster_rcnn")}
    LOSSES.write_text(json.dumps(losses, indent=1) + "\n")
