"""The baseline for DETR and D-FINE: the transformers library, under DistributedDataParallel.

    torchrun --nproc-per-node 2 transformers_ddp.py FOLDER --size 320 --epochs 5

It fine-tunes --model with its own processor and loss, and prints what torchvision_ddp.py does. With
--epochs 0 it scores a model of COCO as it is. Needs that script's venv, with transformers, timm and
scipy.
"""

import argparse
import contextlib
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torchvision.ops import box_convert
from torchvision_ddp import Instances, evaluate, train


class Detector(torch.nn.Module):
    """One of the library's models, called as torchvision's are. Their labels start at 1."""

    def __init__(self, args: argparse.Namespace, categories: list) -> None:
        super().__init__()
        head = {"num_labels": len(categories) - 1, "ignore_mismatched_sizes": True}
        self.model = transformers.AutoModelForObjectDetection.from_pretrained(
            args.model, **(head if args.epochs else {})
        )
        self.kept_ids = None if args.epochs else categories
        if self.model.config.model_type == "detr":
            size = {"shortest_edge": min(args.size, 800), "longest_edge": args.size}
            self.processor = transformers.DetrImageProcessor(size=size)
        else:
            size = {"height": args.size, "width": args.size}
            self.processor = transformers.RTDetrImageProcessor(size=size)

    def forward(self, images: list, targets: list | None = None) -> dict | list:
        inputs = self.processor(
            images=[(255 * x).round().byte() for x in images], return_tensors="pt"
        )
        sizes = [x.shape[1:] for x in images]
        if targets is not None:
            labels = [self._labels(*pair) for pair in zip(targets, sizes, strict=True)]
            return {"loss": self.model(**inputs, labels=labels).loss}
        found = self.processor.post_process_object_detection(self.model(**inputs), 0.0, sizes)
        for each in found:
            labels, ids = each["labels"].tolist(), self.kept_ids
            each["labels"] = [(ids.index(x) if x in ids else 0) if ids else x + 1 for x in labels]
        return found

    @staticmethod
    def _labels(target: dict, size: torch.Size) -> dict:
        boxes = box_convert(target["boxes"] / torch.tensor(size[::-1] * 2), "xyxy", "cxcywh")
        return {"class_labels": target["labels"] - 1, "boxes": boxes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="facebook/detr-resnet-50", help="a hub name or a folder")
    parser.add_argument("--size", type=int, default=1333, help="longer side, in pixels")
    parser.add_argument("--epochs", type=int, default=0)
    parser.add_argument("--batch-per-rank", type=int, default=4)
    parser.add_argument("--steps", type=int, default=0, help="time this many, and score nothing")
    # The rates and the clipping are those of DETR's authors.
    parser.set_defaults(lr=1e-4, backbone_factor=0.1, clip=0.1, seed=0, bfloat16=False)
    parser.set_defaults(float16_allreduce=False)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    with contextlib.redirect_stdout(sys.stderr):
        val, report = Instances(args.folder, "val", masks=False, flip=False), {}
        model = Detector(args, val.categories).to(memory_format=torch.channels_last)
        args.has_unused_weights = model.model.config.model_type == "d_fine"
        if args.epochs:
            data = Instances(args.folder, "train", masks=False, flip=True)
            report["images_per_second"] = train(model.train(), data, args)
        report |= {} if args.steps else evaluate(model, val)
    if dist.get_rank() == 0:
        print(json.dumps({key: round(float(value), 4) for key, value in report.items()}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
