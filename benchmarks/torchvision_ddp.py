"""The PyTorch baseline: torchvision detectors under DistributedDataParallel.

    torchrun --nproc-per-node 2 torchvision_ddp.py FOLDER --model retinanet

FOLDER is as `convert --to coco` writes it. Rank 0 prints one JSON line: COCO AP of the last
weights, training images per second (first five steps left out) and wall-clock seconds.
Needs torch, torchvision, pycocotools, safetensors and huggingface_hub, in a venv of its own.
"""

import argparse
import contextlib
import json
import math
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torchvision
from huggingface_hub import hf_hub_download
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from safetensors.torch import load_file
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.retinanet import RetinaNetHead
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

WIDTH = 64  # channels of the pyramid and of every head
RATIOS = (0.5, 1.0, 2.0)
UNTIMED_STEPS = 5


class Instances(torch.utils.data.Dataset):
    def __init__(self, folder: Path, split: str, masks: bool, flip: bool) -> None:
        self.coco = COCO(folder / "annotations" / f"instances_{split}.json")
        self.root, self.masks, self.flip = folder / split, masks, flip
        self.ids = sorted(self.coco.imgs)
        self.categories = [None, *sorted(self.coco.cats)]

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, dict]:
        info = self.coco.imgs[self.ids[index]]
        pixels = np.array(Image.open(self.root / info["file_name"]).convert("RGB"))
        image = torch.from_numpy(pixels).permute(2, 0, 1).float() / 255
        objects = [a for a in self.coco.imgToAnns[info["id"]] if min(a["bbox"][2:]) > 0]
        boxes = torch.tensor([a["bbox"] for a in objects], dtype=torch.float32).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        labels = [self.categories.index(a["category_id"]) for a in objects]
        target = {"boxes": boxes, "labels": torch.tensor(labels, dtype=torch.int64)}
        if self.masks:
            masks = np.array([self.coco.annToMask(a) for a in objects], dtype=np.uint8)
            target["masks"] = torch.from_numpy(masks.reshape(-1, *pixels.shape[:2]))
        if self.flip and torch.rand(()) < 0.5:
            image = image.flip(-1)
            boxes[:, [0, 2]] = image.shape[-1] - boxes[:, [2, 0]]
            if self.masks:
                target["masks"] = target["masks"].flip(-1)
        return image, target


def build_model(name: str, classes: int, size: int) -> torch.nn.Module:
    """ResNet-18 with frozen batch norm, stem and first stage, under a narrow pyramid."""
    body = torchvision.models.resnet18(norm_layer=FrozenBatchNorm2d)
    body.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    body.conv1.requires_grad_(False)
    body.layer1.requires_grad_(False)
    stages = {"layer2": "0", "layer3": "1", "layer4": "2"}
    extra = LastLevelP6P7(WIDTH, WIDTH) if name == "retinanet" else None
    backbone = BackboneWithFPN(body, stages, [128, 256, 512], WIDTH, extra_blocks=extra)
    resize = {"min_size": size, "max_size": size}
    if name == "retinanet":
        sizes = tuple(tuple(16 * 2 ** (level + i / 3) for i in range(3)) for level in range(5))
        anchors = AnchorGenerator(sizes, (RATIOS,) * 5)
        # The head of torchvision's v2 recipe: group norm and a GIoU loss.
        head = RetinaNetHead(WIDTH, 9, classes, norm_layer=lambda n: torch.nn.GroupNorm(8, n))
        head.regression_head._loss_type = "giou"
        return detection.RetinaNet(
            backbone, classes, anchor_generator=anchors, head=head, detections_per_img=100, **resize
        )
    two_stage = {
        "rpn_anchor_generator": AnchorGenerator(((24,), (48,), (96,), (192,)), (RATIOS,) * 4),
        "rpn_post_nms_top_n_train": 300,
        "rpn_post_nms_top_n_test": 300,
        "box_batch_size_per_image": 128,
        "box_roi_pool": MultiScaleRoIAlign(["0", "1", "2"], 7, 2, canonical_scale=112),
        "box_head": TwoMLPHead(WIDTH * 49, 256),
        "box_predictor": FastRCNNPredictor(256, classes),
        **resize,
    }
    if name == "faster_rcnn":
        return detection.FasterRCNN(backbone, **two_stage)
    return detection.MaskRCNN(
        backbone,
        mask_roi_pool=MultiScaleRoIAlign(["0", "1", "2"], 14, 2, canonical_scale=112),
        mask_head=MaskRCNNHeads(WIDTH, (WIDTH,) * 4, 1),
        mask_predictor=MaskRCNNPredictor(WIDTH, WIDTH, classes),
        **two_stage,
    )


def train(model: torch.nn.Module, data: Instances, args: argparse.Namespace) -> float:
    """AdamW with a linear warm-up and cosine decay; returns images per second."""
    sampler = torch.utils.data.DistributedSampler(data, seed=args.seed, drop_last=True)
    loader = torch.utils.data.DataLoader(
        data, args.batch_per_rank, sampler=sampler, drop_last=True, collate_fn=list
    )
    parallel = torch.nn.parallel.DistributedDataParallel(
        model,
        broadcast_buffers=False,
        gradient_as_bucket_view=True,
        find_unused_parameters=args.has_unused_weights,
    )
    if args.float16_allreduce:
        parallel.register_comm_hook(None, fp16_compress_hook)
    weights = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": [], "lr": args.lr}, {"params": [], "lr": args.lr * args.backbone_factor}]
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            groups["backbone" in name]["params"].append(weight)
    optimizer = torch.optim.AdamW(groups, args.lr, weight_decay=1e-4, fused=True)
    total = args.epochs * len(loader)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda s: min(1, (s + 1) / 25) * (1 + math.cos(math.pi * s / total)) / 2
    )
    finished = []
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for batch in loader:
            images, targets = zip(*batch, strict=True)
            with torch.autocast("cpu", torch.bfloat16, enabled=args.bfloat16):
                loss = sum(parallel(list(images), list(targets)).values())
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, args.clip)
            optimizer.step()
            schedule.step()
            finished.append(time.perf_counter())
            if len(finished) == UNTIMED_STEPS + args.steps and args.steps:
                return images_per_second(finished, args)
    return images_per_second(finished, args)


def load(model: torch.nn.Module, data: Instances, args: argparse.Namespace) -> float:
    """The input alone: decode and flip, and the resizing and padding that the model begins with."""
    loader = torch.utils.data.DataLoader(data, args.batch_per_rank, drop_last=True, collate_fn=list)
    finished = []
    while len(finished) < UNTIMED_STEPS + args.steps:
        for batch in loader:
            model.transform(*map(list, zip(*batch, strict=True)))
            finished.append(time.perf_counter())
    return images_per_second(finished, args)


def images_per_second(finished: list[float], args: argparse.Namespace) -> float:
    timed = finished[UNTIMED_STEPS - 1 :]
    return (len(timed) - 1) * args.batch_per_rank * dist.get_world_size() / (timed[-1] - timed[0])


@torch.no_grad()
def evaluate(model: torch.nn.Module, data: Instances) -> dict[str, float]:
    model.eval()
    found = []
    for index in range(dist.get_rank(), len(data), dist.get_world_size()):
        output = model([data[index][0]])[0]
        for i, (x0, y0, x1, y1) in enumerate(output["boxes"].tolist()):
            if output["labels"][i] == 0:
                continue
            result = {
                "image_id": data.ids[index],
                "category_id": data.categories[output["labels"][i]],
                "bbox": [x0, y0, x1 - x0, y1 - y0],
                "score": float(output["scores"][i]),
            }
            if data.masks:
                result["segmentation"] = rle.encode(np.asfortranarray(output["masks"][i, 0] > 0.5))
            found.append(result)
    shards = [None] * dist.get_world_size()
    dist.all_gather_object(shards, found)
    results = [result for shard in shards for result in shard]
    scores = {}
    for kind in ["bbox", "segm"][: 1 + data.masks] if results and dist.get_rank() == 0 else []:
        scorer = COCOeval(data.coco, data.coco.loadRes(results), kind)
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
        scores |= {f"{kind}/AP": scorer.stats[0], f"{kind}/AP50": scorer.stats[1]}
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", choices=["retinanet", "faster_rcnn", "mask_rcnn"], required=True)
    parser.add_argument("--size", type=int, default=320, help="longer side, in pixels")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-per-rank", type=int, default=4)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bfloat16", action="store_true")
    parser.add_argument("--float16-allreduce", action="store_true")
    parser.add_argument("--steps", type=int, default=0, help="time this many, and score nothing")
    parser.add_argument("--input-only", action="store_true")
    parser.set_defaults(backbone_factor=1.0, clip=10.0, has_unused_weights=False)
    args = parser.parse_args()

    started = time.perf_counter()
    dist.init_process_group("gloo")
    torch.manual_seed(args.seed * 1000 + dist.get_rank())
    masks = args.model == "mask_rcnn"
    with contextlib.redirect_stdout(sys.stderr):
        data = Instances(args.folder, "train", masks, flip=True)
        model = build_model(args.model, len(data.categories), args.size)
        model = model.to(memory_format=torch.channels_last)
        speed, scores = (load if args.input_only else train)(model, data, args), {}
        if not args.steps:
            scores = evaluate(model, Instances(args.folder, "val", masks, flip=False))
    if dist.get_rank() == 0:
        report = {**scores, "images_per_second": speed, "seconds": time.perf_counter() - started}
        print(json.dumps({key: round(float(value), 3) for key, value in report.items()}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
