"""SSD's settings and its spec."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from hvd_detect.config.model_schema import BoxLoss, ModelConfig, NormKind
from hvd_detect.config.schema import Config
from hvd_detect.config.validation import rises
from hvd_detect.config.values import Auto, extensible, fraction, setting
from hvd_detect.errors import InputError
from hvd_detect.models.backbones.specs import BackboneUse, backbone_of
from hvd_detect.models.one_stage.config import OneStageConfig
from hvd_detect.models.spec import (
    ModelSpec,
    builder,
    keys_of,
    other_keys,
    resolve_norm,
    unread_by_pyramid,
)


@dataclass(frozen=True)
class SsdConfig(OneStageConfig):
    background_iou: float = fraction(0.5, "the IoU below which an anchor is a negative")
    score_by_iou: bool = setting(False, "whether a score learns its box's IoU")
    class_loss: Literal["auto", "softmax", "sigmoid", "focal"] | str = extensible(
        "auto", "the classification loss; auto is focal with a pyramid, and softmax without"
    )
    box_loss: BoxLoss | str = extensible("smooth_l1", "the box loss")
    box_scales: tuple[float, float] = setting(
        (10.0, 5.0), "the factors on the deltas of a box's centre and size", above=0
    )
    form: Literal["classic", "lite", "fpn", "fpnlite", "efficientdet", "pooling"] = setting(
        "classic", "what makes SSD's maps: extra layers, a pyramid or pools; see docs/models.md"
    )
    separable_extras: bool | Auto = setting(
        "auto", "whether the extra layers are separable; auto is true in the lite form", od_api=True
    )
    norm: NormKind = setting(
        "auto", "the norm outside the backbone; auto is model.norm, or group if that is frozen"
    )
    kernel_size: int = setting(
        3, "the kernel size of the layers that give classes and boxes", least=1, most=7
    )
    mining: bool | Auto = setting(
        "auto", "whether only the hardest negatives are learnt; auto is true with softmax"
    )
    negatives_per_object: float = setting(
        3.0, "the hard negatives that are mined for each positive", above=0
    )
    least_negatives: int | Auto = setting(
        "auto",
        "the fewest hard negatives that are mined in an image; auto is as many as for one positive",
        least=0,
        od_api=True,
    )
    most_mined: int | None = setting(
        None, "the most anchors that hard negative mining keeps in an image", least=1, od_api=True
    )
    anchor_sizes: tuple[float, ...] = setting(
        (0.2, 0.95),
        "the anchors' sizes without a pyramid, in fractions of the image's side: for the first "
        "and last map, or for each",
        above=0,
    )
    anchor_ratios: tuple[float, ...] = setting(
        (1.0, 0.5, 2.0, 0.3333, 3.0),
        "the anchors' aspect ratios without a pyramid, as height over width",
        above=0,
    )
    anchor_between: float | None = setting(
        1.0,
        "the aspect ratio of one more anchor, whose size lies halfway to the next map's",
        above=0,
        od_api=True,
    )
    anchor_smallest: float | Auto | None = setting(
        "auto",
        "the size of the smallest of the first map's three anchors; auto is half that map's size, "
        "and none gives it the same anchors as the other maps",
        above=0,
    )
    anchor_grid: Literal["longer", "fitted", "strides"] = setting(
        "longer",
        "whether the anchors' cells divide the longer side, divide each side, or follow the "
        "strides; see docs/models.md",
        od_api=True,
    )

    @property
    def has_pyramid(self) -> bool:
        return self.form in ("fpn", "fpnlite", "efficientdet")

    @property
    def is_separable(self) -> bool:
        return self.form in ("lite", "fpnlite", "efficientdet")

    @property
    def has_softmax(self) -> bool:
        if self.class_loss == "auto":
            return not self.has_pyramid
        return self.class_loss == "softmax"

    @property
    def has_focal_loss(self) -> bool:
        if self.class_loss == "auto":
            return self.has_pyramid
        return self.class_loss == "focal"

    @property
    def is_mining(self) -> bool:
        if self.mining == "auto":
            return self.has_softmax
        return bool(self.mining)


class SsdSpec(ModelSpec):
    defines: ClassVar = {"ssd": SsdConfig}
    zoo_heads = "ssd"

    def describe(self, config: ModelConfig) -> str:
        form = config.ssd.form
        return "EfficientDet" if form == "efficientdet" else f"{self.title} ({form})"

    def norms(self, config: ModelConfig) -> dict[str, str]:
        return super().norms(config) | {"ssd.norm": config.ssd.norm}

    def backbone_use(self, config: ModelConfig) -> BackboneUse:
        if config.ssd.form == "pooling":
            return "first_maps"
        return "maps" if config.ssd.has_pyramid else "wide_maps"

    def has_anchors(self, config: ModelConfig) -> bool:
        return config.ssd.has_pyramid

    def has_plain_convolutions(self, config: ModelConfig) -> bool:
        return super().has_plain_convolutions(config) and not config.ssd.is_separable

    def unread_keys(self, config: ModelConfig) -> set[str]:
        ssd: SsdConfig = config.ssd
        unread = keys_of("ssd", *ssd.unread_by_losses())
        if ssd.has_pyramid:
            unread |= unread_by_pyramid(config)
            unread |= keys_of("ssd", "anchor_sizes", "anchor_ratios", "anchor_between")
            unread |= keys_of("ssd", "anchor_smallest", "anchor_grid")
        else:
            unread |= other_keys(config, "pyramid", "channels", "min_level", "max_level")
            unread.add("anchors")
        has_extra_layers = ssd.form in ("classic", "lite")
        unread.add("ssd.convolutions" if has_extra_layers else "ssd.separable_extras")
        if not ssd.is_mining:
            unread |= keys_of("ssd", "negatives_per_object", "least_negatives", "most_mined")
        return unread

    def validate(self, config: Config) -> None:
        super().validate(config)
        ssd: SsdConfig = config.model.ssd
        pyramid = config.model.pyramid
        if not pyramid.enabled:
            raise InputError("for SSD, model.ssd.form decides. Set model.pyramid.enabled=true.")
        is_sized_by_canvas = not ssd.has_pyramid and ssd.anchor_grid == "longer"
        if is_sized_by_canvas and config.data.short_side and not config.data.stretch:
            raise InputError(
                "SSD without a pyramid sizes its anchors by the image, so data.short_side needs "
                "data.stretch=true."
            )
        can_pool = backbone_of(config.model).suits_pooling_ssd and pyramid.min_level == 4
        if ssd.form == "pooling" and not (can_pool and ssd.anchor_smallest is None):
            raise InputError(
                "model.ssd.form=pooling pools the map at model.pyramid.min_level=4 of a mobile "
                "backbone, and needs model.ssd.anchor_smallest=none."
            )
        if not rises(ssd.anchor_sizes):
            raise InputError("model.ssd.anchor_sizes must list the smaller first.")
        maps = pyramid.max_level - pyramid.min_level + 1
        if len(ssd.anchor_sizes) not in (2, maps):
            raise InputError(
                "model.ssd.anchor_sizes takes the first and the last size, or one for each of the "
                f"{maps} maps."
            )
        if ssd.background_iou > ssd.object_iou:
            raise InputError("model.ssd.background_iou must not be above its object_iou.")

    def resolve(self, config: ModelConfig, source: ModelConfig | None) -> ModelConfig:
        return resolve_norm("ssd", config, source)


SSD = SsdSpec("SSD", builder("ssd.model:Ssd"), sections=("pyramid", "anchors", "ssd"))
