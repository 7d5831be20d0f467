"""Logs a translated job under the TensorBoard tags of the Object Detection API and TF-slim."""

import numpy as np

from hvd_detect.runs.folder import Record
from hvd_detect.runs.summaries import Summaries
from hvd_detect.system.output_files import write_durably
from hvd_detect.training.logging.loggers import Logger, RunInfo

# Their tag for each of our loss terms, by the model's family.
_LOSS_TAGS = {
    "ssd": {"class": "Loss/classification_loss", "box": "Loss/localization_loss"},
    "centernet": {
        "class": "Loss/object_center",
        "size": "Loss/box/scale",
        "offset": "Loss/box/offset",
    },
    "classifier": {"class": "losses/softmax_cross_entropy_loss/value"},
}
_TWO_STAGE_LOSS_TAGS = {
    "class": "Loss/BoxClassifierLoss/classification_loss",
    "box": "Loss/BoxClassifierLoss/localization_loss",
    "mask": "Loss/BoxClassifierLoss/mask_loss",
    "rpn_objectness": "Loss/RPNLoss/objectness_loss",
    "rpn_box": "Loss/RPNLoss/localization_loss",
}
_COCO_TAGS = {
    "AP": "Precision/mAP",
    "AP50": "Precision/mAP@.50IOU",
    "AP75": "Precision/mAP@.75IOU",
    "AP_small": "Precision/mAP (small)",
    "AP_medium": "Precision/mAP (medium)",
    "AP_large": "Precision/mAP (large)",
    "AR1": "Recall/AR@1",
    "AR10": "Recall/AR@10",
    "AR": "Recall/AR@100",
    "AR_small": "Recall/AR@100 (small)",
    "AR_medium": "Recall/AR@100 (medium)",
    "AR_large": "Recall/AR@100 (large)",
}
_SCORE_TAGS = {
    "top1": "eval/Accuracy",
    "top5": "eval/Recall_5",
    **{f"bbox/{ours}": f"DetectionBoxes_{tag}" for ours, tag in _COCO_TAGS.items()},
    **{f"segm/{ours}": f"DetectionMasks_{tag}" for ours, tag in _COCO_TAGS.items()},
    **{f"keypoints/{ours}": f"DetectionKeypoints_{tag}" for ours, tag in _COCO_TAGS.items()},
}


class Dashboards(Logger):
    """Writes the old tags into the run's train/ and eval/, and the report into translation.txt."""

    def __init__(self, report: str) -> None:
        self._report = report

    def start(self, run: RunInfo) -> None:
        write_durably(run.folder / "translation.txt", self._report.encode(errors="replace"))
        self._run = run
        self._train = Summaries(run.folder / "train", run.first_step)
        self._eval = Summaries(run.folder / "eval", run.first_step)

    def scores(self, record: Record) -> None:
        scalars = {tag: record[key] for key, tag in _SCORE_TAGS.items() if key in record}
        self._eval.add_scalars(scalars, record["step"])

    def step(self, record: Record) -> None:
        family = self._run.settings["model.type"].removeprefix("keypoint_")
        scalars = {}
        for term, tag in _LOSS_TAGS.get(family, _TWO_STAGE_LOSS_TAGS).items():
            if f"loss/{term}" in record:
                scalars[tag] = record[f"loss/{term}"]
        prefix = "" if family == "classifier" else "Loss/"
        penalty = self._l2_penalty()
        scalars |= {
            f"{prefix}total_loss": record["loss"] + penalty,
            f"{prefix}regularization_loss": penalty,
            "learning_rate": record["learning_rate"],
            "steps_per_sec": record["images_per_second"] / record["global_batch"],
        }
        self._train.add_scalars(scalars, record["step"])

    def _l2_penalty(self) -> float:
        """Returns the weight decay as a term of the loss. Their total includes it, and ours not."""
        weight_decay = self._run.settings["optimizer.weight_decay"]
        if not weight_decay:
            return 0.0
        squares = 0.0
        for name, tensor in self._run.weights.items():
            if name.endswith("/kernel"):
                squares += float(np.square(tensor).sum())
        return weight_decay / 2 * squares
