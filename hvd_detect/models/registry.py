"""The specs of our own models by their `model.type`, and what follows from a config's spec."""

import pkgutil
from collections.abc import Callable
from typing import Any

from hvd_detect.config import extensions
from hvd_detect.config.keys import updated
from hvd_detect.config.model_schema import ModelConfig, OneStageConfig, RpnConfig
from hvd_detect.config.schema import Config
from hvd_detect.config.validation import has_imagenet_weights, require, rises
from hvd_detect.errors import InputError
from hvd_detect.models.backbones.hgnet_sizes import HGNETS
from hvd_detect.models.detr.recipes import detr_recipe, dfine_recipe
from hvd_detect.models.spec import BackboneUse, ExportFormat, ModelSpec

_UNPADDED = ("inception_v3", "inception_resnet_v2")


class _RetinaNetSpec(ModelSpec):
    def has_anchors(self, config: ModelConfig) -> bool:
        return True

    def validate(self, config: Config) -> None:
        super().validate(config)
        require({"RetinaNet needs model.pyramid.enabled=true.": config.model.pyramid.enabled})
        _validate_matcher("retinanet", config.model.retinanet)


class _GflSpec(ModelSpec):
    def validate(self, config: Config) -> None:
        super().validate(config)
        model = config.model
        require(
            {
                "GFL needs model.pyramid.enabled=true.": model.pyramid.enabled,
                "a mask head cannot be quantised: no 8-bit runtime has its RoIAlign. Set "
                "model.type=gfl.": self.targets != "masks" or not model.quantisation.enabled,
            }
        )


class _SsdSpec(ModelSpec):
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
        return config.has_resnet and not config.ssd.is_separable

    def validate(self, config: Config) -> None:
        super().validate(config)
        ssd, pyramid, data = config.model.ssd, config.model.pyramid, config.data
        maps = pyramid.max_level - pyramid.min_level + 1
        is_mobile = config.model.backbone.startswith("mobile")
        sized_by_canvas = not ssd.has_pyramid and ssd.anchor_grid == "longer"
        require(
            {
                "for SSD, model.ssd.form decides. Set model.pyramid.enabled=true.": pyramid.enabled,
                "SSD without a pyramid sizes its anchors by the image, so data.short_side needs "
                "data.stretch=true.": not sized_by_canvas or data.stretch or not data.short_side,
                "model.ssd.form=pooling pools the map at model.pyramid.min_level=4 of a mobile "
                "backbone, and needs model.ssd.anchor_smallest=none.": ssd.form != "pooling"
                or (is_mobile and pyramid.min_level == 4 and ssd.anchor_smallest is None),
                "model.ssd.anchor_sizes must list the smaller first.": rises(ssd.anchor_sizes),
                "model.ssd.anchor_sizes takes the first and the last size, or one for each of the "
                f"{maps} maps.": len(ssd.anchor_sizes) in (2, maps),
            }
        )
        _validate_matcher("ssd", ssd)

    def resolve(self, config: ModelConfig, source: ModelConfig | None) -> ModelConfig:
        return _with_own_norm("ssd", config, source)


class _CenterNetSpec(ModelSpec):
    zoo_heads = "centernet"

    def norms(self, config: ModelConfig) -> dict[str, str]:
        return super().norms(config) | {"centernet.norm": config.centernet.norm}

    def backbone_use(self, config: ModelConfig) -> BackboneUse:
        return "centres"

    def fine_tuning(self, config: ModelConfig) -> dict[str, Any]:
        adam = {"optimizer.type": "adamw", "optimizer.learning_rate": 2e-4}
        return super().fine_tuning(config) | adam

    def resolve(self, config: ModelConfig, source: ModelConfig | None) -> ModelConfig:
        return _with_own_norm("centernet", config, source)


class _TwoStageSpec(ModelSpec):
    zoo_heads = "faster_rcnn"

    def backbone_use(self, config: ModelConfig) -> BackboneUse:
        return "maps" if config.pyramid.enabled else "regions"

    def has_anchors(self, config: ModelConfig) -> bool:
        return True

    def most_detections(self, config: ModelConfig) -> int:
        return min(config.detections.limit, config.rpn.proposals)

    def validate(self, config: Config) -> None:
        super().validate(config)
        model = config.model
        require(
            {
                "VGG's dense layers, as a box head, need model.box_head.pool_size=7.": (
                    model.backbone != "vgg16"
                    or model.pyramid.enabled
                    or model.box_head.pool_size == 7
                ),
                "a two-stage model has model.pyramid.type=fpn.": model.pyramid.type == "fpn",
                "R-FCN, and a mask head with model.mask_head.zoo_side, work on one map. Set "
                "model.pyramid.enabled=false.": not model.pyramid.enabled
                or not (model.type == "rfcn" or model.mask_head.zoo_side),
                "VGG has no last stage for R-FCN or for model.mask_head.zoo_side. Use a ResNet.": (
                    model.backbone != "vgg16"
                    or not (model.type == "rfcn" or model.mask_head.zoo_side)
                ),
                "a two-stage model cannot be quantised: no 8-bit runtime has its RoIAlign. Use ssd "
                "or retinanet.": not model.quantisation.enabled,
            }
        )
        _validate_matcher("rpn", model.rpn)


class _DetrSpec(ModelSpec):
    def most_detections(self, config: ModelConfig) -> int:
        return min(config.detections.limit, config.detr.queries)

    def fine_tuning(self, config: ModelConfig) -> dict[str, Any]:
        return detr_recipe()

    def validate(self, config: Config) -> None:
        super().validate(config)
        _validate_transformer(config.model, {"detr.width": config.model.detr.width}, "detr")


class _DFineSpec(ModelSpec):
    def norms(self, config: ModelConfig) -> dict[str, str]:
        return super().norms(config) | {"dfine.norm": config.dfine.norm}

    def most_detections(self, config: ModelConfig) -> int:
        return min(config.detections.limit, config.dfine.queries)

    def has_plain_convolutions(self, config: ModelConfig) -> bool:
        return False

    def fine_tuning(self, config: ModelConfig) -> dict[str, Any]:
        return dfine_recipe(config)

    def validate(self, config: Config) -> None:
        super().validate(config)
        dfine, pyramid = config.model.dfine, config.model.pyramid
        maps = 6 - pyramid.min_level
        widths = {"dfine.width": dfine.width, "pyramid.channels": pyramid.channels}
        _validate_transformer(config.model, widths, "dfine")
        require(
            {
                "model.dfine.bins must be odd, so that one lies on the edge.": dfine.bins % 2,
                f"model.dfine.points takes a number for each of the {maps} maps from "
                "model.pyramid.min_level to 5.": len(dfine.points_on(maps)) == maps,
            }
        )

    def resolve(self, config: ModelConfig, source: ModelConfig | None) -> ModelConfig:
        return _with_own_norm("dfine", config, source)


class _ClassifierSpec(ModelSpec):
    zoo_heads = "slim"

    def validate(self, config: Config) -> None:
        super().validate(config)
        backbone, data = config.model.backbone, config.data
        is_large_enough = data.stretch and min(data.size, data.short_side or 75) >= 75
        if backbone in _UNPADDED and not is_large_enough:
            raise InputError(
                f"as a classifier, {backbone} needs data.stretch=true and sides of 75 px or more."
            )


def _builder(name: str) -> Callable[..., Any]:
    """Imports the model, and so TensorFlow, only when one is built."""
    return lambda *arguments: pkgutil.resolve_name(f"hvd_detect.models.{name}")(*arguments)


# Pooling regions is too slow for a phone, and has no 8-bit form.
_NOT_LITERT: tuple[ExportFormat, ...] = ("saved_model", "onnx")
SPECS: dict[str, ModelSpec] = {
    "retinanet": _RetinaNetSpec("RetinaNet", _builder("retinanet.model:RetinaNet")),
    "ssd": _SsdSpec("SSD", _builder("ssd.model:Ssd")),
    "gfl": _GflSpec("GFL", _builder("gfl.model:Gfl")),
    "mask_gfl": _GflSpec(
        "GFL with masks", _builder("gfl.model:Gfl"), targets="masks", exports=_NOT_LITERT
    ),
    "centernet": _CenterNetSpec("CenterNet", _builder("centernet.model:CenterNet")),
    "keypoint_centernet": _CenterNetSpec(
        "CenterNet with keypoints", _builder("centernet.model:CenterNet"), targets="keypoints"
    ),
    "faster_rcnn": _TwoStageSpec(
        "Faster R-CNN", _builder("rcnn.faster_rcnn:FasterRcnn"), exports=_NOT_LITERT
    ),
    "mask_rcnn": _TwoStageSpec(
        "Mask R-CNN",
        _builder("rcnn.faster_rcnn:FasterRcnn"),
        targets="masks",
        exports=_NOT_LITERT,
    ),
    "rfcn": _TwoStageSpec("R-FCN", _builder("rcnn.faster_rcnn:Rfcn"), exports=_NOT_LITERT),
    "detr": _DetrSpec("DETR", _builder("detr.detr:Detr"), exports=_NOT_LITERT),
    "dfine": _DFineSpec("D-FINE", _builder("detr.dfine:DFine")),
    "classifier": _ClassifierSpec(
        "Classifier", _builder("classifier.model:Classifier"), targets="classes"
    ),
}
# For a small dataset without masks, and for one with them.
RECOMMENDED = "gfl", "mask_gfl"


def spec_of(config: ModelConfig) -> ModelSpec:
    if config.type in SPECS:
        return SPECS[config.type]
    spec = extensions.load(config.type, "model.type")
    if not isinstance(spec, ModelSpec):
        raise InputError(
            f"model.type: {config.type} is not a ModelSpec. Name one, such as "
            'MINE = ModelSpec("My detector", MyDetector).'
        )
    return spec


def has_norm(config: ModelConfig, kind: str) -> bool:
    return kind in spec_of(config).norms(config).values()


def ghost_group_size(config: ModelConfig) -> int:
    """How many consecutive images must stay in one pass of one rank."""
    return config.ghost_size if has_norm(config, "ghost") else 1


def resolve_model(config: ModelConfig, source: ModelConfig | None = None) -> ModelConfig:
    """The config without any `auto`. `source` is the model that it is fine-tuned from."""
    weights = _usual_weights(config) if config.weights == "auto" else config.weights
    norm, frozen_stages = ("group", 0) if weights == "none" else ("frozen", 2)
    automatic = {"weights": weights, "norm": norm, "frozen_stages": frozen_stages}
    automatic["backbone_padding"] = "exact"
    if source:
        automatic = {name: getattr(source, name) for name in automatic}
    if source and config.pixel_mean is None:
        pixels = {"pixel_mean": source.pixel_mean, "pixel_deviation": source.pixel_deviation}
        config = updated(config, pixels)
    if config.trainable:
        automatic["frozen_stages"] = 0
    config = updated(config, {k: v for k, v in automatic.items() if getattr(config, k) == "auto"})
    return spec_of(config).resolve(config, source)


def _usual_weights(config: ModelConfig) -> str:
    if config.has_resnet:
        return f"timm/{config.backbone}.a1_in1k"
    if config.has_dinov2:
        return "facebook/dinov2-small"
    has_none = (
        config.backbone in HGNETS or config.has_own_backbone or not has_imagenet_weights(config)
    )
    return "none" if has_none else "imagenet"


def _with_own_norm(section: str, config: ModelConfig, source: ModelConfig | None) -> ModelConfig:
    """Settles the norm of the layers after the backbone."""
    if getattr(config, section).norm != "auto":
        return config
    # A new layer has no statistics to freeze, and a trained one keeps the kind that it has.
    has_statistics = getattr(source, section).norm != "group" if source else config.norm != "frozen"
    return updated(config, {f"{section}.norm": config.norm if has_statistics else "group"})


def _validate_transformer(config: ModelConfig, widths: dict[str, int], section: str) -> None:
    heads = getattr(config, section).heads
    for key, width in widths.items():
        if width % heads or width % 4:
            raise InputError(f"model.{key} must be a multiple of 4 and of model.{section}.heads.")
    if config.quantisation.enabled:
        raise InputError("a transformer cannot be quantised here. Use ssd, retinanet or gfl.")


def _validate_matcher(section: str, config: OneStageConfig | RpnConfig) -> None:
    if config.background_iou > config.object_iou:
        raise InputError(f"model.{section}.background_iou must not be above its object_iou.")
