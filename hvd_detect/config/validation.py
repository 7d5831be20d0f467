"""Checks of settings against each other. Each kind of model adds its own, in its `ModelSpec`."""

from collections.abc import Mapping
from operator import attrgetter

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.config.schema import Config
from hvd_detect.errors import InputError


def validate(config: Config) -> None:
    data, train, optimizer = config.data, config.train, config.optimizer
    factor_steps = optimizer.factor_steps or ()
    keys = "contrast", "saturation", "square_crop", "square_zoom", "window.area", "window.aspect"
    ranges = {key: attrgetter(key)(data.augment) for key in keys}
    require(
        {
            "set train.epochs or train.steps.": train.epochs or train.steps,
            "set train.batch_per_rank or train.global_batch.": (
                train.batch_per_rank or train.global_batch
            ),
            "data.more_val adds to data.val. Set that too.": data.val or not data.more_val,
            "data.augment.scale must list the smaller zoom first.": rises(data.augment.scale),
            **{
                f"data.augment.{key} must list the smaller first.": rises(pair or ())
                for key, pair in ranges.items()
            },
            "data.short_side must not be above data.size.": (
                data.stretch or (data.short_side or 0) <= data.size
            ),
            "data.resize.square pads, and data.stretch leaves nothing to pad. Set one of them.": (
                not (data.stretch and data.resize.square)
            ),
            "optimizer.decay_end must be above optimizer.decay_start.": (
                optimizer.decay_end is None or optimizer.decay_end > optimizer.decay_start
            ),
            "optimizer.factor_steps must rise, and have one of optimizer.factors for each.": (
                rises(factor_steps) and len(factor_steps) == len(optimizer.factors or ())
            ),
        }
    )
    _validate_backbone(config.model)


def require(conditions: Mapping[str, object]) -> None:
    """Raises the message of the first condition that does not hold."""
    for message, holds in conditions.items():
        if not holds:
            raise InputError(message)


def rises(values: tuple[float, ...]) -> bool:
    return list(values) == sorted(values)


def has_imagenet_weights(model: ModelConfig) -> bool:
    """Whether `model.weights` can give the backbone any."""
    name = model.backbone
    without = "inception_v2", "mobiledet", "mobilenet_edgetpu", "hourglass"
    is_slims = model.zoo_backbone and name.startswith("nasnet")
    return model.has_own_backbone or not (name.startswith(without) or is_slims)


def _validate_backbone(model: ModelConfig) -> None:
    name = model.backbone
    if (model.pixel_mean is None) != (model.pixel_deviation is None):
        raise InputError("model.pixel_mean and model.pixel_deviation go together. Set both.")
    require(
        {
            f"{name} has no weights to load. Set model.weights=none, or use model.init_from.": (
                has_imagenet_weights(model) or model.weights in ("auto", "none")
            ),
            "model.atrous is for a ResNet or inception_resnet_v2, with "
            "model.pyramid.enabled=false.": not model.atrous
            or (not model.pyramid.enabled and (model.has_resnet or name == "inception_resnet_v2")),
            f"{name} cannot be quantised. Use a ResNet or a MobileNet.": not (
                model.quantisation.enabled and name.startswith(("hgnet_v2_b", "dinov2_small"))
            ),
            "model.resnet.norm_epsilon=0 is for model.norm=frozen. Set it to 1e-5.": (
                model.resnet.norm_epsilon or model.norm == "frozen"
            ),
            f"model.depth_multiplier is for MobileNets and Inception v2, not {name}. Set it to "
            "1.": model.depth_multiplier == 1 or name.startswith(("mobile", "inception_v2")),
            f"model.backbone_width is for ResNets, not {name}. Set it to 64.": (
                model.backbone_width == 64 or model.has_resnet or name == "hourglass104"
            ),
            "ImageNet's weights are for model.resnet.layout=torch. Set that, or "
            "model.weights=none.": (
                not model.has_resnet
                or model.resnet.layout == "torch"
                or model.weights == "none"
                or model.init_from
            ),
        }
    )
