"""DETR and D-FINE beside the transformers library, and DINOv2 on the same sets.

    python -m benchmarks.against_transformers FOLDER --torch VENV/bin/python --set NAME=PATH[,VAL]

It runs as `small_sets` does, and may share its FOLDER. --coco names a part of COCO to score the
published DETR on, and --dfine a folder with a D-FINE whose step is timed.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.against_pytorch import TORCH_VARIABLES
from benchmarks.in_turn import last_json, output_of
from benchmarks.small_sets import SCORED_ONCE, Table, cell

BASELINE = Path(__file__).with_name("transformers_ddp.py")
DETR, SIZE = "pretrained:detr_r50", 320


class Comparison(Table):
    def theirs(self, title: str, name: str, *flags: str) -> dict:
        launcher = [self._options.torch, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
        command = [*launcher, "--nproc-per-node=2", BASELINE, self._data(name), *flags]
        return self._once(title, lambda: last_json(output_of(command, **TORCH_VARIABLES)))

    def published(self) -> dict[str, dict]:
        """The published DETR's scores on the set named coco."""
        ours, onnx = [sys.executable, "-m"], self._folder / "detr_r50.onnx"

        def score(model: object) -> dict:
            if model == onnx and not onnx.exists():
                output_of([*ours, "hvd_detect.export", DETR, "--format=onnx", f"--output={onnx}"])
            flags = f"--data={self._data('coco')}", "--json"
            return last_json(output_of([*ours, "hvd_detect.evaluate", model, *flags]))

        return {
            "transformers": self.theirs("coco-transformers", "coco"),
            "ours": self._once("coco-detr_r50", lambda: score(DETR)),
            "ours as ONNX": self._once("coco-detr_r50-onnx", lambda: score(onnx)),
        }

    def detr(self, name: str) -> dict[str, dict]:
        epochs = self._options.epochs
        flags = f"--data={self._data(name)}", f"model.init_from={DETR}", f"data.size={SIZE}"
        flags += f"train.epochs={epochs}", SCORED_ONCE
        title = f"{name}-detr-{epochs}"
        return {
            "transformers": self.theirs(
                f"{title}-transformers", name, f"--size={SIZE}", f"--epochs={epochs}"
            ),
            "ours": self._once(title, lambda: self._train(title, *flags)),
        }

    def speeds(self, name: str, title: str, ours: str, theirs: str, size: int) -> dict[str, dict]:
        """Ten steps of each, after their warm-up, with the same images and no EMA."""
        title = f"{name}-{title}-speed"
        flags = f"--data={self._data(name)}", f"model.init_from={ours}", "train.steps=15"
        flags += f"data.size={size}", "train.batch_per_rank=4", "data.augment.mosaic=0"
        flags += "train.eval_every=0", "train.log_every=5", "optimizer.ema_decay=0"
        # Each further canvas would be compiled within the timed steps.
        flags += ("data.buckets=1",)
        their_flags = f"--model={theirs}", f"--size={size}", "--epochs=1", "--steps=10"
        return {
            "transformers": self.theirs(f"{title}-transformers", name, *their_flags),
            "ours": self._once(title, lambda: self._train(title, *flags)),
        }


def show(title: str, results: dict[str, dict]) -> None:
    print(title)
    for name, result in results.items():
        speed = (
            f", {result['images_per_second']:.2f} images/s" if "images_per_second" in result else ""
        )
        print(f"  {name}: {cell(result)}{speed}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("folder", type=Path)
    add("--torch", required=True, help="the Python of the baseline's venv")
    add("--set", dest="sets", action="append", default=[], metavar="NAME=PATH")
    add("--coco", metavar="PATH", help="images of COCO with their annotations")
    add("--dfine", metavar="FOLDER", help="as transformers saves it; timed on the first set")
    add("--epochs", type=int, default=4)
    add("overrides", nargs="*", metavar="key=value", help="for all of our trainings")
    options = parser.parse_intermixed_args()
    names = dict(each.split("=", 1) for each in options.sets)
    options.sets, options.masks = names | {"coco": options.coco}, {}
    options.folder.mkdir(parents=True, exist_ok=True)
    table = Comparison(options)
    if options.coco:
        show("the published DETR on COCO", table.published())
    for name in names:
        show(f"DETR on {name}", table.detr(name))
        show(f"DINOv2 on {name}", {"ours": table.ours(name, "gfl_dinov2_small", SCORED_ONCE)})
    for name in list(names)[:1]:
        show("DETR's speed", table.speeds(name, "detr", DETR, "facebook/detr-resnet-50", SIZE))
        if folder := options.dfine:
            show("D-FINE's speed", table.speeds(name, "dfine", folder, folder, 640))


if __name__ == "__main__":
    main()
