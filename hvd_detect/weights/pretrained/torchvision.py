"""Imports torchvision's RetinaNet, Faster R-CNN and Mask R-CNN on a ResNet with a pyramid."""

from pathlib import Path

import numpy as np

from hvd_detect.errors import InputError
from hvd_detect.weights.pretrained.coco import COCO, LAST_ID
from hvd_detect.weights.pretrained.source import ConvertedModel
from hvd_detect.weights.pytorch import (
    RESNET_RULES,
    Rules,
    read_tensors,
    renamed,
    resnet_settings,
    take_outputs,
)
from hvd_detect.weights.weights import Arrays

# Models that we do not read, by how one of their tensors' names starts, and what to do instead.
_OTHER_MODELS = {
    "transformer.encoder.": "DETR in its authors' layout. Use pretrained:detr_r50",
    "model.query_position_embeddings.": "transformers' DETR. Put its config.json beside it",
    "model.decoder.lqe_layers.": "transformers' D-FINE. Put its config.json beside it",
    "decoder.decoder.lqe_layers.": "D-FINE in its authors' layout. Use pretrained:dfine_s, or "
    "convert it with the transformers library",
    "backbone.fpn.inner_blocks.0.1.": "one of torchvision's v2 detectors, whose heads have batch "
    "norm. Use the first version, such as pretrained:faster_rcnn_r50",
    "head.classification_head.conv.0.1.": "torchvision's FCOS or its RetinaNet v2. Use "
    "pretrained:retinanet_r50",
    "roi_heads.keypoint_head.": "torchvision's Keypoint R-CNN. Use pretrained:faster_rcnn_r50",
    "backbone.bottom_up.": "a model of detectron2. Use pretrained:faster_rcnn_r50",
    "layer1.0.conv1.": "a ResNet with no detector on it. Give it as model.weights",
    "embeddings.cls_token": "a vision transformer with no detector on it. If it is DINOv2, give it "
    "as model.weights, with model.backbone=dinov2_small",
}
# The published files have the names of older releases, which lack a last ".0".
_RULES: Rules = [
    (r"^backbone\.fpn\.extra_blocks\.p", "pyramid.output"),
    (r"^backbone\.body", "backbone"),
    *RESNET_RULES,
    *(
        (rf"^head\.(\w+)_head\.conv\.({n}\.0|{2 * n})$", rf"head.\1_tower.conv{n + 1}")
        for n in range(4)
    ),
    (r"classification_tower", "class_tower"),
    (r"regression_tower", "box_tower"),
    (r"classification_head\.cls_logits", "classes"),
    (r"regression_head\.bbox_reg", "boxes"),
    (r"^rpn\.head\.conv(\.0\.0)?", "rpn.conv"),
    (r"^rpn\.head\.cls_logits", "rpn.objectness"),
    (r"^rpn\.head\.bbox_pred", "rpn.boxes"),
    (r"^roi_heads\.box_head\.fc6", "box_head.dense1"),
    (r"^roi_heads\.box_head\.fc7", "box_head.dense2"),
    (r"^roi_heads\.box_predictor\.cls_score", "box_head.classes"),
    (r"^roi_heads\.box_predictor\.bbox_pred", "box_head.boxes"),
    *(
        (rf"^roi_heads\.mask_head\.({n}\.0|mask_fcn{n + 1})$", f"mask_head.conv{n + 1}")
        for n in range(4)
    ),
    (r"^roi_heads\.mask_predictor\.conv5_mask", "mask_head.upsample"),
    (r"^roi_heads\.mask_predictor\.mask_fcn_logits", "mask_head.classes"),
]
_SHARED_SETTINGS = {
    "model.anchors.rounded": True,
    "data.size": 1333,
    "data.short_side": 800,
}
_RETINANET = {
    "model.type": "retinanet",
    "model.anchors.scales": (1, 2 ** (1 / 3), 2 ** (2 / 3)),
    "model.retinanet.group_norm": False,
    "model.retinanet.score_by_iou": False,
    "model.retinanet.box_loss": "l1",
}
_TWO_STAGE = {
    "model.pyramid.min_level": 2,
    "model.pyramid.max_level": 6,
    "model.anchors.size": 8,
    "model.anchors.scales": (1,),
    "model.rpn.candidates": 1000,
    "model.box_head.pooling": "align_v1",
}
# Their anchors have this many ratios, and RetinaNet's as many scales.
_RATIOS = 3
_POOL_SIZE = 7


def convert_torchvision(path: Path, is_published: bool) -> ConvertedModel:
    """Converts a state_dict. `is_published` says that it is torchvision's own, trained on COCO."""
    tensors = read_tensors(path)
    _require_known_model(path, tensors)
    if "rpn.head.cls_logits.weight" in tensors:
        converted = _two_stage(renamed(tensors, [*_pyramid_rules(min_level=2), *_RULES]))
    else:
        converted = _retinanet(renamed(tensors, [*_pyramid_rules(min_level=3), *_RULES]))
    settings = {
        **_SHARED_SETTINGS,
        **resnet_settings(converted.arrays),
        "model.pyramid.channels": len(converted.arrays["pyramid/output5/bias"]),
        # No file holds the epsilon. torchvision sets it to 0 only for its own COCO weights.
        "model.resnet.norm_epsilon": 0 if is_published else 1e-5,
        **converted.settings,
    }
    return converted._replace(settings=settings)


def _require_known_model(path: Path, tensors: Arrays) -> None:
    for start, advice in _OTHER_MODELS.items():
        if any(name.startswith(start) for name in tensors):
            raise InputError(f"{path} is {advice}.")
    if "backbone.body.conv1.weight" not in tensors:
        raise InputError(
            f"{path} is a PyTorch model that we do not read, with tensors such as "
            f"{', '.join(list(tensors)[:3]) or 'none'}. We read torchvision's RetinaNet, Faster "
            "R-CNN and Mask R-CNN on a ResNet, and folders with transformers' DETR or D-FINE."
        )


def _pyramid_rules(min_level: int) -> Rules:
    """Their pyramid numbers its layers from 0, and ours by their levels."""
    rules = []
    for number in range(4):
        level = min_level + number
        rules.append((rf"^backbone\.fpn\.inner_blocks\.{number}(\.0)?$", f"pyramid.lateral{level}"))
        rules.append((rf"^backbone\.fpn\.layer_blocks\.{number}(\.0)?$", f"pyramid.output{level}"))
    return rules


def _retinanet(arrays: Arrays) -> ConvertedModel:
    # Their anchors run through the scales first, and ours through the ratios. This is their
    # number for each of ours, [anchors, 1].
    anchors = np.arange(_RATIOS**2).reshape(_RATIOS, -1).T.reshape(-1, 1)
    if len(arrays["head/boxes/bias"]) != 4 * len(anchors):
        raise ValueError("it has anchors of its own, which the file does not describe")
    columns = len(arrays["head/classes/bias"]) // len(anchors)
    classes = _classes(columns, first_id=0)
    take_outputs(arrays, "head/classes", (anchors * columns + list(classes)).ravel())
    take_outputs(arrays, "head/boxes", (anchors * 4 + np.arange(4)).ravel())
    return ConvertedModel(_RETINANET, classes, arrays)


def _two_stage(arrays: Arrays) -> ConvertedModel:
    # Their background is the first class, and has boxes and masks too. Ours is the last.
    classes = _classes(len(arrays["box_head/classes/bias"]), first_id=1)
    ids = np.array(list(classes))
    take_outputs(arrays, "box_head/classes", [*ids, 0])
    take_outputs(arrays, "box_head/boxes", (ids[:, None] * 4 + np.arange(4)).ravel())
    # They flatten a region with its channels first, and we with its cells first.
    width = len(arrays["box_head/dense1/bias"])
    by_channel = arrays["box_head/dense1/kernel"].reshape(-1, _POOL_SIZE**2, width)
    arrays["box_head/dense1/kernel"] = by_channel.swapaxes(0, 1).reshape(-1, width)

    settings = _TWO_STAGE | {"model.type": "faster_rcnn", "model.box_head.width": width}
    if "mask_head/classes/kernel" in arrays:
        settings["model.type"] = "mask_rcnn"
        _convert_mask_head(arrays, ids)
    return ConvertedModel(settings, classes, arrays)


def _convert_mask_head(arrays: Arrays, ids: np.ndarray) -> None:
    # Their last layer is a 1x1 convolution, and ours is dense.
    take_outputs(arrays, "mask_head/classes", ids)
    arrays["mask_head/classes/kernel"] = arrays["mask_head/classes/kernel"][0, 0]
    # Their 2x2 transposed convolution is our 1x1 convolution, with outputs for all four cells:
    # [2, 2, outputs, inputs] -> [1, 1, inputs, 4 * outputs]
    kernel = arrays["mask_head/upsample/kernel"]
    arrays["mask_head/upsample/kernel"] = kernel.reshape(-1, kernel.shape[-1]).T[None, None]
    arrays["mask_head/upsample/bias"] = np.tile(arrays["mask_head/upsample/bias"], 4)


def _classes(columns: int, first_id: int) -> dict[int, str]:
    """The file has no names, so classes other than COCO's are named by their numbers."""
    if columns == LAST_ID + 1:
        return COCO
    return {id: str(id) for id in range(first_id, columns)}
