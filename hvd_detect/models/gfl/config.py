"""GFL's settings and its specs. With masks, it borrows Mask R-CNN's mask head and its settings."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.config.schema import Config
from hvd_detect.config.values import extensible, setting
from hvd_detect.errors import InputError
from hvd_detect.models.spec import (
    NOT_LITERT,
    ModelSpec,
    builder,
    keys_of,
    other_keys,
    unread_by_pyramid,
)

# What the mask head reads of `model.box_head`: how many regions it learns from, and their pooling.
_READ_BY_MASK_HEAD = ("samples", "object_share", "balance_classes", "pooling", "stride_16_size")


@dataclass(frozen=True)
class GflConfig:
    convolutions: int = setting(2, "the depth of the towers that a pyramid's levels share", least=0)
    norm: Literal["group", "ghost", "sync"] = setting(
        "group",
        "the norm after the backbone. group is in the towers; a ghost or sync norm is in the "
        "pyramid instead, and folds into its convolutions, which suits 8 bits",
    )
    bins: int = setting(
        12, "the bins of an edge's distance from its cell: 0, 1, 2, ... strides", least=4
    )
    positives: int = setting(7, "how many cells learn each object", least=1)
    score_power: float = setting(
        0.5, "the exponent of a cell's score in its alignment with an object", least=0, most=2
    )
    iou_power: float = setting(
        4.0, "the exponent of a cell's IoU in its alignment with an object", above=0, most=8
    )
    class_loss: Literal["focal"] | str = extensible("focal", "the classification loss")
    class_weight: float = setting(2.0, "the weight of the classification loss", least=0)
    box_loss: Literal["giou"] | str = extensible("giou", "the box loss")
    box_weight: float = setting(2.0, "the weight of the box loss", least=0)
    edge_weight: float = setting(0.5, "the weight of the distribution focal loss", least=0)
    zooms: tuple[float, ...] = setting(
        (1.0,),
        "the factors by which an image is enlarged for prediction, with one pass for each",
        least=0.5,
        most=2,
    )
    mirror: bool = setting(
        False,
        "whether every second pass of model.gfl.zooms sees a mirror image; a new run without "
        "flips turns this off, unless you set it yourself",
    )


class GflSpec(ModelSpec):
    defines: ClassVar = {"gfl": GflConfig}

    def norms(self, config: ModelConfig) -> dict[str, str]:
        return super().norms(config) | {"gfl.norm": config.gfl.norm}

    def unread_keys(self, config: ModelConfig) -> set[str]:
        # GFL has no anchors, but its cells' centres lie where theirs would.
        unread = other_keys(config, "anchors", "offset") | unread_by_pyramid(config)
        if self.targets != "masks":
            return unread | {"box_head", "mask_head"}
        unread |= other_keys(config, "box_head", *_READ_BY_MASK_HEAD)
        return unread | keys_of("mask_head", "zoo_side", "zoo_width")

    def validate(self, config: Config) -> None:
        super().validate(config)
        if not config.model.pyramid.enabled:
            raise InputError("GFL needs model.pyramid.enabled=true.")
        if self.targets == "masks" and config.model.quantisation.enabled:
            raise InputError(
                "a mask head cannot be quantised: no 8-bit runtime has its RoIAlign. Set "
                "model.type=gfl."
            )


GFL = GflSpec(
    "GFL", builder("gfl.model:Gfl"), sections=("pyramid", "anchors", "gfl", "box_head", "mask_head")
)
MASK_GFL = replace(GFL, title="GFL with masks", targets="masks", exports=NOT_LITERT)
