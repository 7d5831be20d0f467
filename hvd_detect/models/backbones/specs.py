"""What each backbone declares about itself, so that no other code needs to look at its name.

A new backbone is one file in this folder, and one entry in `BACKBONES`. Specs are read before
TensorFlow starts, so this module imports a backbone's file only to build it.
"""

import pkgutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from hvd_detect.config.extensions import is_extension
from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.errors import InputError

if TYPE_CHECKING:
    from hvd_detect.models.backbones.backbone import Backbone
    from hvd_detect.nn.scope import Scope

# What a model reads of its backbone:
#   maps        the last map of each stage, lined up with the image
#   wide_maps   the same, but at stride 16 a MobileNet's next expansion, as SSD has it
#   centres     the same, but tapped where CenterNet taps them
#   first_maps  only the maps up to stride 16
#   regions     the maps up to stride 16, and the last stage as a box head
#   last_map    only the last map, which need not line up with the image
BackboneUse = Literal["maps", "wide_maps", "centres", "first_maps", "regions", "last_map"]

# Where `model.weights` comes from, and so which importer reads it:
#   torch_resnet    a PyTorch file under timm's or torchvision's names
#   torch_dinov2    a PyTorch file under the names of transformers
#   detector        a pretrained detector, of which only the backbone is taken
#   keras           the Keras network that the backbone was rebuilt from, by its layers' names
#   keras_in_order  a Keras network that has the same convolutions and norms in the same order
Importer = Literal["torch_resnet", "torch_dinov2", "detector", "keras", "keras_in_order"]
# How the names of the files that Keras loads weights from end.
_KERAS_FILES = (".h5", ".hdf5", ".keras", ".json")


class DFineRecipe(NamedTuple):
    """How a COCO-trained D-FINE on this backbone is fine-tuned, as in D-FINE-seg."""

    learning_rate: float
    backbone_learning_rate: float
    freezes_norm: bool = False


@dataclass(frozen=True)
class BackboneSpec:
    """A feature extractor, which `model.backbone` names."""

    # The class or function in this folder, as module:name, that makes the `Backbone` from a
    # scope, the `model` settings and a `BackboneUse`.
    builder: str
    # None where there are no weights that `model.weights` could give.
    importer: Importer | None = None
    # What model.weights=auto stands for.
    default_weights: str = "none"
    # The network's weights in timm, which a new run at the full width prefers. A backbone that
    # has some can take timm's form, `model.timm_backbone`, besides that of Keras and the zoo.
    timm_weights: str | None = None
    # The key under `model` that makes the network narrower or wider.
    width_setting: Literal["backbone_width", "depth_multiplier"] | None = None
    can_quantise: bool = True
    # Whether `model.atrous` can keep its level 4 at stride 8.
    can_dilate: bool = False
    # Whether it suits SSD's pooling form, which leaves out all layers after stride 16.
    suits_pooling_ssd: bool = False
    # Whether no convolution is depthwise. On a CPU, only such a network gains from bfloat16.
    has_plain_convolutions: bool = False
    # Whether it gives only one map, at stride 4, which only CenterNet can use.
    has_one_map: bool = False
    # Whether it has no stage after stride 16, so that its dense layers serve as the box head.
    has_dense_box_head: bool = False
    # Whether the settings `model.resnet.*` apply to it.
    reads_resnet_settings: bool = False
    # As a classifier it is unpadded, and needs stretched images with sides of this many pixels.
    least_classifier_side: int | None = None
    # Whether the Object Detection API's SSD and Faster R-CNN need `model.zoo_backbone` with it.
    differs_in_zoo: bool = False
    # The spec that stands for this one under `model.zoo_backbone`, where that is another network.
    zoo_spec: "BackboneSpec | None" = None
    dfine_recipe: DFineRecipe | None = None
    # Whether it is a user's own Keras network, whose layers have to be checked.
    is_users: bool = False

    @property
    def can_load_weights(self) -> bool:
        """Whether `model.weights` can be anything but none."""
        return self.importer is not None

    def usual_weights(self, config: ModelConfig) -> str:
        """What `model.weights=auto` stands for."""
        # TensorFlow's checkpoints hold the Keras form.
        if self.timm_weights and config.depth_multiplier == 1 and not config.init_from:
            return self.timm_weights
        return self.default_weights

    def takes_timm_form(self, config: ModelConfig) -> bool:
        """Whether a new model has timm's form. Its first weights decide, if it has any."""
        if config.init_from or not self.timm_weights:
            return False
        if config.weights == "none":
            return config.timm_backbone
        is_from_keras = config.weights == "imagenet" or Path(config.weights).suffix in _KERAS_FILES
        return not is_from_keras

    def build(self, scope: "Scope", config: ModelConfig, use: BackboneUse = "maps") -> "Backbone":
        """Makes the backbone and its variables. This imports TensorFlow."""
        builder = pkgutil.resolve_name(f"{__package__}.{self.builder}")
        backbone = builder(scope, config, use)
        if config.pixel_mean and config.pixel_deviation:
            backbone.pixels = backbone.pixels._replace(
                mean=config.pixel_mean, deviation=config.pixel_deviation, shift=0.0
            )
        return backbone

    def validate(self, config: ModelConfig) -> None:
        """Raises if the backbone cannot work with these settings."""
        name = config.backbone
        if not self.can_load_weights and config.weights not in ("auto", "none"):
            raise InputError(
                f"{name} has no weights to load. Set model.weights=none, or use model.init_from."
            )
        if config.timm_backbone and not self.timm_weights:
            raise InputError(
                f"model.timm_backbone is for MobileNet v2 and v3 and EfficientNet-B0, not {name}. "
                "Set it to false."
            )
        if config.atrous and (config.pyramid.enabled or not self.can_dilate):
            raise InputError(
                "model.atrous is for a ResNet or inception_resnet_v2, with "
                "model.pyramid.enabled=false."
            )
        if config.quantisation.enabled and not self.can_quantise:
            raise InputError(f"{name} cannot be quantised. Use a ResNet or a MobileNet.")
        if config.depth_multiplier != 1 and self.width_setting != "depth_multiplier":
            raise InputError(
                f"model.depth_multiplier is for MobileNets and Inception v2, not {name}. "
                "Set it to 1."
            )
        if config.backbone_width != 64 and self.width_setting != "backbone_width":
            raise InputError(f"model.backbone_width is for ResNets, not {name}. Set it to 64.")
        loads_weights = config.weights != "none" and not config.init_from
        if self.reads_resnet_settings and loads_weights and config.resnet.layout != "torch":
            raise InputError(
                "ImageNet's weights are for model.resnet.layout=torch. Set that, or "
                "model.weights=none."
            )


def _resnet(depth: int) -> BackboneSpec:
    return BackboneSpec(
        "resnet:ResNet",
        importer="torch_resnet",
        default_weights=f"timm/resnet{depth}.a1_in1k",
        width_setting="backbone_width",
        can_dilate=True,
        has_plain_convolutions=True,
        reads_resnet_settings=True,
    )


def _hgnet(recipe: DFineRecipe) -> BackboneSpec:
    return BackboneSpec("hgnet:Hgnet", importer="detector", can_quantise=False, dfine_recipe=recipe)


_FROM_KERAS = BackboneSpec("keras_graph:build", importer="keras", default_weights="imagenet")
_MOBILENET = replace(_FROM_KERAS, width_setting="depth_multiplier", suits_pooling_ssd=True)
_NASNET = replace(
    _FROM_KERAS, differs_in_zoo=True, zoo_spec=BackboneSpec("nasnet:build", differs_in_zoo=True)
)
_EFFICIENTNET = BackboneSpec(
    "efficientnet:build", importer="keras_in_order", default_weights="imagenet", differs_in_zoo=True
)
_MOBILEDET = BackboneSpec(
    "mobiledet:build", width_setting="depth_multiplier", suits_pooling_ssd=True
)
_DINOV2 = BackboneSpec(
    "dinov2:Dinov2",
    importer="torch_dinov2",
    default_weights="facebook/dinov2-small",
    has_plain_convolutions=True,
    can_quantise=False,
)

BACKBONES: dict[str, BackboneSpec] = {
    "resnet18": _resnet(18),
    "resnet34": _resnet(34),
    "resnet50": _resnet(50),
    "resnet101": _resnet(101),
    "resnet152": _resnet(152),
    "mobilenet_v1": _MOBILENET,
    "mobilenet_v2": replace(_MOBILENET, timm_weights="timm/mobilenetv2_100.ra_in1k"),
    "mobilenet_v3": replace(_MOBILENET, timm_weights="timm/mobilenetv3_large_100.ra_in1k"),
    "mobilenet_v3_small": replace(_MOBILENET, timm_weights="timm/mobilenetv3_small_100.lamb_in1k"),
    "inception_v2": BackboneSpec(
        "inception_v2:build", width_setting="depth_multiplier", differs_in_zoo=True
    ),
    "inception_v3": replace(_FROM_KERAS, least_classifier_side=75),
    "inception_resnet_v2": replace(
        _FROM_KERAS, least_classifier_side=75, can_dilate=True, differs_in_zoo=True
    ),
    "nasnet_mobile": _NASNET,
    "nasnet_large": _NASNET,
    "vgg16": replace(_FROM_KERAS, has_dense_box_head=True),
    "efficientnet_v2_b0": _FROM_KERAS,
    "efficientnet_v2_s": _FROM_KERAS,
    "convnext_tiny": _FROM_KERAS,
    "hgnet_v2_b0": _hgnet(DFineRecipe(5e-4, 5e-4)),
    "hgnet_v2_b2": _hgnet(DFineRecipe(3e-4, 3e-4)),
    "hgnet_v2_b4": _hgnet(DFineRecipe(3.2e-4, 2e-5, freezes_norm=True)),
    "hgnet_v2_b5": _hgnet(DFineRecipe(4e-4, 4e-6, freezes_norm=True)),
    "dinov2_small": _DINOV2,
    "dinov2_small_adapter": replace(_DINOV2, builder="dinov2:AdaptedDinov2"),
    "resnet50_v2": _FROM_KERAS,
    "resnet101_v2": _FROM_KERAS,
    "efficientnet_b0": replace(_EFFICIENTNET, timm_weights="timm/efficientnet_b0.ra_in1k"),
    "efficientnet_b1": _EFFICIENTNET,
    "efficientnet_b2": _EFFICIENTNET,
    "efficientnet_b3": _EFFICIENTNET,
    "efficientnet_b4": _EFFICIENTNET,
    "efficientnet_b5": _EFFICIENTNET,
    "efficientnet_b6": _EFFICIENTNET,
    "efficientnet_b7": _EFFICIENTNET,
    "mobiledet_cpu": _MOBILEDET,
    "mobiledet_dsp": _MOBILEDET,
    "mobiledet_edgetpu": _MOBILEDET,
    "mobiledet_gpu": _MOBILEDET,
    "mobilenet_edgetpu": _MOBILEDET,
    "hourglass104": BackboneSpec(
        "hourglass:Hourglass", width_setting="backbone_width", has_one_map=True
    ),
}
_USERS_OWN = BackboneSpec(
    "keras_graph:build", importer="keras", suits_pooling_ssd=True, is_users=True
)


def backbone_of(config: ModelConfig) -> BackboneSpec:
    """The spec of `model.backbone`, which may be a user's module:name. That is not imported."""
    if is_extension(config.backbone):
        return _USERS_OWN
    spec = BACKBONES[config.backbone]
    if config.zoo_backbone and spec.zoo_spec:
        return spec.zoo_spec
    return spec
