"""Times torchvision's forward and backward pass on a GPU, as the baseline for run_step.py.

    python benchmarks/gpu/torchvision_step.py IMAGES retinanet faster_rcnn mask_rcnn

The work is that of the *_r50_coco recipes: images of 800 x 1344 with seven objects each, in
bfloat16, with frozen norms, stem and first stage, and 1,000 proposals.
"""

import json
import sys
import time

import numpy as np
import torch
from torchvision.models import detection, resnet50
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops import FrozenBatchNorm2d
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

HEIGHT, WIDTH, OBJECTS, CLASSES = 800, 1344, 7, 80
UNTIMED, TIMED = 10, 30


def build_model(name: str) -> torch.nn.Module:
    body = resnet50(norm_layer=FrozenBatchNorm2d)
    body.conv1.requires_grad_(False)
    body.layer1.requires_grad_(False)
    # As in our ResNet: without it, random weights overflow and leave no proposal.
    for key, scale in body.named_buffers():
        if key.endswith("bn3.weight"):
            scale.fill_(0.2)
    first, top = (2, LastLevelP6P7(256, 256)) if name == "retinanet" else (1, None)
    stages = {f"layer{n}": str(n - first) for n in range(first, 5)}
    backbone = BackboneWithFPN(body, stages, [128 << n for n in range(first, 5)], 256, top)
    size = {"min_size": HEIGHT, "max_size": WIDTH}
    if name == "retinanet":
        return detection.RetinaNet(backbone, CLASSES, **size)
    family = detection.MaskRCNN if name == "mask_rcnn" else detection.FasterRCNN
    return family(backbone, CLASSES + 1, rpn_post_nms_top_n_train=1000, **size)


def make_target(with_masks: bool) -> dict[str, torch.Tensor]:
    corners = torch.rand(OBJECTS, 2) / 2
    boxes = torch.cat([corners, corners + 0.1 + 0.4 * torch.rand(OBJECTS, 2)], 1)
    target = {
        "boxes": boxes * torch.tensor([WIDTH, HEIGHT] * 2),
        "labels": torch.randint(1, CLASSES, [OBJECTS]),
    }
    if with_masks:
        target["masks"] = torch.ones(OBJECTS, HEIGHT, WIDTH, dtype=torch.uint8)
    return {key: value.cuda() for key, value in target.items()}


def measure(name: str, count: int, layout: torch.memory_format) -> dict[str, object]:
    torch.manual_seed(0)
    torch.cuda.reset_peak_memory_stats()
    model = build_model(name).cuda().to(memory_format=layout).train()
    images = list(torch.rand(count, 3, HEIGHT, WIDTH).cuda())
    targets = [make_target(name == "mask_rcnn") for _ in images]
    milliseconds = []
    for _ in range(UNTIMED + TIMED):
        model.zero_grad()
        started = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = sum(model(images, targets).values())
        loss.backward()
        torch.cuda.synchronize()
        milliseconds.append(1000 * (time.perf_counter() - started))
    return {
        "step": f"torchvision {name}, {count} images, {layout}",
        "device": torch.cuda.get_device_name(),
        "ms_quartiles": np.percentile(milliseconds[UNTIMED:], [25, 50, 75]).round(2).tolist(),
        "gigabytes": round(torch.cuda.max_memory_allocated() / 1e9, 2),
        "loss": loss.item(),
    }


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    for name in sys.argv[2:]:
        for layout in (torch.contiguous_format, torch.channels_last):
            print(json.dumps(measure(name, int(sys.argv[1]), layout)), flush=True)
