"""Imports torchvision's RetinaNet, Faster R-CNN and Mask R-CNN on a ResNet with a pyramid."""

from pathlib import Path

import numpy as np

from hvd_detect.errors import InputError
from hvd_detect.weights.pretrained.coco import COCO, LAST_ID
from hvd_detect.weights.pretrained.published import ConvertedModel
from hvd_detect.weights.pytorch import (
    RESNET,
    Arrays,
    Rules,
    read_tensors,
    renamed,
    resnet_settings,
    take_outputs,
)

# The start of a tensor's name that gives a model away, what it is, and what to do with it.
_OTHERS = {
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
    *RESNET,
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
_SHARED = {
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
_RATIOS, _POOL_SIZE = 3, 7


def convert_torchvision(path: Path, is_published: bool) -> ConvertedModel:
    """`is_published` says that the file is one of torchvision's own, with COCO's weights."""
    tensors = read_tensors(path)
    for start, advice in _OTHERS.items():
        if any(name.startswith(start) for name in tensors):
            raise InputError(f"{path} is {advice}.")
    if "backbone.body.conv1.weight" not in tensors:
        raise InputError(
            f"{path} is a PyTorch model that we do not read, with tensors such as "
            f"{', '.join(list(tensors)[:3]) or 'none'}. We read torchvision's RetinaNet, Faster "
            "R-CNN and Mask R-CNN on a ResNet, and folders with transformers' DETR or D-FINE."
        )
    is_two_stage = "rpn.head.cls_logits.weight" in tensors
    pyramid = [
        (rf"^backbone\.fpn\.{theirs}_blocks\.{n}(\.0)?$", f"pyramid.{ours}{n + 3 - is_two_stage}")
        for theirs, ours in (("inner", "lateral"), ("layer", "output"))
        for n in range(4)
    ]
    arrays = renamed(tensors, [*pyramid, *_RULES])
    settings, classes, _ = (_two_stage if is_two_stage else _retinanet)(arrays)
    of_body = resnet_settings(arrays)
    of_body["model.pyramid.channels"] = len(arrays["pyramid/output5/bias"])
    # No file holds the epsilon. torchvision sets it to 0 only when it loads its own COCO weights.
    of_body["model.resnet.norm_epsilon"] = 0 if is_published else 1e-5
    return ConvertedModel({**_SHARED, **of_body, **settings}, classes, arrays)


def _retinanet(arrays: Arrays) -> ConvertedModel:
    # Their anchors run through the scales first, and ours through the ratios.
    anchors = np.arange(_RATIOS**2).reshape(_RATIOS, -1).T.reshape(-1, 1)
    if len(arrays["head/boxes/bias"]) != 4 * len(anchors):
        raise ValueError("it has anchors of its own, which the file does not describe")
    columns = len(arrays["head/classes/bias"]) // len(anchors)
    classes = _classes(columns, first=0)
    take_outputs(arrays, "head/classes", (anchors * columns + list(classes)).ravel())
    take_outputs(arrays, "head/boxes", (anchors * 4 + np.arange(4)).ravel())
    return ConvertedModel(_RETINANET, classes, arrays)


def _two_stage(arrays: Arrays) -> ConvertedModel:
    # Their background is the first class, and has boxes and masks too.
    classes = _classes(len(arrays["box_head/classes/bias"]), first=1)
    ids = np.array(list(classes))
    take_outputs(arrays, "box_head/classes", [*ids, 0])
    take_outputs(arrays, "box_head/boxes", (ids[:, None] * 4 + np.arange(4)).ravel())
    # They flatten a region with its channels first.
    width = len(arrays["box_head/dense1/bias"])
    by_cell = arrays["box_head/dense1/kernel"].reshape(-1, _POOL_SIZE**2, width)
    arrays["box_head/dense1/kernel"] = by_cell.swapaxes(0, 1).reshape(-1, width)
    if has_masks := "mask_head/classes/kernel" in arrays:
        take_outputs(arrays, "mask_head/classes", ids)
        arrays["mask_head/classes/kernel"] = arrays["mask_head/classes/kernel"][0, 0]
        # A transposed convolution lists its outputs before its inputs.
        kernel = arrays["mask_head/upsample/kernel"]
        arrays["mask_head/upsample/kernel"] = kernel.reshape(-1, kernel.shape[-1]).T[None, None]
        arrays["mask_head/upsample/bias"] = np.tile(arrays["mask_head/upsample/bias"], 4)
    own = {"model.type": "mask_rcnn" if has_masks else "faster_rcnn", "model.box_head.width": width}
    return ConvertedModel(_TWO_STAGE | own, classes, arrays)


def _classes(columns: int, first: int) -> dict[int, str]:
    """The file has no names, so classes other than COCO's are named by their numbers."""
    return COCO if columns == LAST_ID + 1 else {id: str(id) for id in range(first, columns)}
