"""The TensorBoard tags that the Object Detection API and TF-slim write, and the report."""

import numpy as np

from hvd_detect.runs.checkpoints import write_durably
from hvd_detect.runs.folder import Record
from hvd_detect.runs.summaries import Summaries
from hvd_detect.training.logging.loggers import Logger, RunInfo

_BOX_HEAD, _RPN = "Loss/BoxClassifierLoss/", "Loss/RPNLoss/"
_TERMS = {
    "ssd": {"class": "Loss/classification_loss", "box": "Loss/localization_loss"},
    "centernet": {
        "class": "Loss/object_center",
        "size": "Loss/box/scale",
        "offset": "Loss/box/offset",
    },
    "classifier": {"class": "losses/softmax_cross_entropy_loss/value"},
}
_TWO_STAGE_TERMS = {
    "class": f"{_BOX_HEAD}classification_loss",
    "box": f"{_BOX_HEAD}localization_loss",
    "mask": f"{_BOX_HEAD}mask_loss",
    "rpn_objectness": f"{_RPN}objectness_loss",
    "rpn_box": f"{_RPN}localization_loss",
}
_SIZES = {"": "", **{f"_{size}": f" ({size})" for size in ("small", "medium", "large")}}
_COCO = {"AP50": "Precision/mAP@.50IOU", "AP75": "Precision/mAP@.75IOU"}
_COCO |= {"AR1": "Recall/AR@1", "AR10": "Recall/AR@10"}
_COCO |= {f"AP{ours}": f"Precision/mAP{theirs}" for ours, theirs in _SIZES.items()}
_COCO |= {f"AR{ours}": f"Recall/AR@100{theirs}" for ours, theirs in _SIZES.items()}
_SCORES = {"top1": "eval/Accuracy", "top5": "eval/Recall_5"}
_SCORES |= {
    f"{kind}/{ours}": f"Detection{things}_{theirs}"
    for kind, things in (("bbox", "Boxes"), ("segm", "Masks"), ("keypoints", "Keypoints"))
    for ours, theirs in _COCO.items()
}


class Dashboards(Logger):
    def __init__(self, report: str) -> None:
        self._report = report

    def start(self, run: RunInfo) -> None:
        write_durably(run.folder / "translation.txt", self._report.encode(errors="replace"))
        self._run = run
        self._train, self._eval = (
            Summaries(run.folder / x, run.first_step) for x in ("train", "eval")
        )

    def scores(self, record: Record) -> None:
        scores = {tag: record[key] for key, tag in _SCORES.items() if key in record}
        self._eval.add_scalars(scores, record["step"])

    def step(self, record: Record) -> None:
        kind, decay = self._run.settings["model.type"], self._run.settings["optimizer.weight_decay"]
        terms = _TERMS.get(kind.removeprefix("keypoint_"), _TWO_STAGE_TERMS)
        tags = {tag: record[f"loss/{key}"] for key, tag in terms.items() if f"loss/{key}" in record}
        kernels = (x for name, x in self._run.weights.items() if decay and name.endswith("/kernel"))
        penalty = decay / 2 * sum(float(np.square(each).sum()) for each in kernels)
        prefix = "" if kind == "classifier" else "Loss/"
        tags |= {
            f"{prefix}total_loss": record["loss"] + penalty,
            f"{prefix}regularization_loss": penalty,
            "learning_rate": record["learning_rate"],
            "steps_per_sec": record["images_per_second"] / record["global_batch"],
        }
        self._train.add_scalars(tags, record["step"])
