"""The settings that `model.retinanet` and `model.ssd` share."""

from dataclasses import dataclass

from hvd_detect.config.model_schema import BoxLoss, MatchBest
from hvd_detect.config.values import extensible, fraction, setting


@dataclass(frozen=True)
class OneStageConfig:
    convolutions: int = setting(4, "the depth of the towers that a pyramid's levels share", least=0)
    background_iou: float = fraction(0.4, "the IoU below which an anchor is a negative")
    object_iou: float = fraction(0.5, "the IoU from which an anchor is a positive")
    match_best: MatchBest = setting(
        "tied", "which of an object's best anchors are positives at any IoU", od_api=True
    )
    focal_alpha: float = fraction(
        0.25, "the weight of positives in the focal loss, without score_by_iou"
    )
    focal_gamma: float = setting(2.0, "the exponent of the focal loss", least=1)
    score_by_iou: bool = setting(True, "whether a score learns its box's IoU (quality focal loss)")
    class_loss: str = extensible("focal", "the classification loss")
    class_weight: float = setting(1.0, "the weight of the classification loss", least=0)
    box_loss: BoxLoss | str = extensible("giou", "the box loss")
    box_weight: float = setting(1.0, "the weight of the box loss", least=0)
    box_delta: float = setting(
        1.0, "the error at which smooth_l1 turns from a square to a line", above=0, od_api=True
    )
    box_scales: tuple[float, float] = setting(
        (1.0, 1.0), "the factors on the deltas of a box's centre and size", above=0
    )

    @property
    def has_focal_loss(self) -> bool:
        return self.class_loss == "focal"

    def unread_by_losses(self) -> list[str]:
        """The names of the settings that belong to other losses than the chosen ones."""
        unread = []
        if not self.has_focal_loss:
            unread.append("focal_gamma")
        if not self.has_focal_loss or self.score_by_iou:
            unread.append("focal_alpha")
        if self.box_loss != "smooth_l1":
            unread.append("box_delta")
        return unread
