"""The settings under `model` that belong to no one family of models.

A family's own sections, such as `model.gfl`, are declared in the `config.py` of its folder.
"""

from dataclasses import dataclass, make_dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

from hvd_detect.config import model_specs
from hvd_detect.config.values import Auto, extensible, fraction, open_section, setting

# What a model learns from: boxes, masks or keypoints with their boxes, or a class for each image.
Targets = Literal["boxes", "masks", "keypoints", "classes"]
MatchBest = Literal["tied", "first", "off"]
BoxLoss = Literal["l1", "smooth_l1", "l2", "iou", "giou"]
Pooling = Literal["align", "align_v1", "crop", "plain_crop"]
NormKind = Literal["auto", "frozen", "group", "ghost", "sync"]

# The sections of this file that a model has only if its spec names them.
_OPTIONAL_SECTIONS = ("pyramid", "anchors", "keypoints")


@dataclass(frozen=True)
class ResNetConfig:
    layout: Literal["torch", "caffe", "keras"] = setting(
        "torch",
        "the ResNet's variant. caffe, as in TensorFlow's zoo, strides in a block's first layer and "
        "does not scale pixels; keras is caffe with BGR pixels and torch's pooling",
        od_api=True,
    )
    activation: Literal["relu", "relu6"] = setting(
        "relu", "the activation after each of the ResNet's layers", od_api=True
    )
    norm_epsilon: float = setting(
        1e-5, "the epsilon that the ResNet's norms add to the variance", least=0
    )
    strided_head: bool = setting(
        False, "whether the ResNet's last stage keeps its stride as a box head", od_api=True
    )


@dataclass(frozen=True)
class PyramidConfig:
    enabled: bool = setting(
        True,
        "whether there is a feature pyramid. Without one, a two-stage model has one map at stride "
        "16, and the backbone's last stage is its box head",
    )
    channels: int = setting(256, "the width of the pyramid and of the heads' convolutions", least=8)
    min_level: int = setting(
        3, "the level of the finest map, whose stride is 2^min_level", least=2, most=5
    )
    max_level: int = setting(
        7, "the level of the coarsest map, whose stride is 2^max_level", least=5, most=9
    )
    chained: bool = setting(
        False,
        "whether each level of an FPN merges the smoothed level above, with stride 32 unsmoothed",
        od_api=True,
    )
    smooth_top: bool = setting(
        True, "whether an FPN smooths its map at stride 32; TensorFlow 1's does not", od_api=True
    )
    type: Literal["fpn", "bifpn"] = setting(
        "fpn", "the kind of pyramid; bifpn is EfficientDet's, and is for one-stage models"
    )
    repeats: int = setting(3, "how many times a BiFPN passes down and up", least=1)
    fusion: Literal["weighted", "sum"] = setting("weighted", "how a BiFPN's node joins its inputs")


@dataclass(frozen=True)
class AnchorConfig:
    size: float = setting(4.0, "an anchor's side, in strides of its map", above=0)
    scales: tuple[float, ...] = setting(
        (1.0, 1.26, 1.587),
        "the sides of each cell's anchors, as multiples of anchors.size",
        above=0,
    )
    ratios: tuple[float, ...] = setting(
        (0.5, 1.0, 2.0), "the anchors' aspect ratios, as height over width", above=0
    )
    offset: float | Literal["middle", "cell"] = setting(
        0.5,
        "the centre of a map's first cell, in pixels; middle is half a stride; cell follows "
        "TensorFlow's padding, with half a stride if the stride divides the canvas and else 0",
    )
    rounded: bool = setting(
        False, "whether the anchors' sides and centres are whole pixels, as in torchvision"
    )


@dataclass(frozen=True)
class KeypointConfig:
    names: tuple[str, ...] | None = setting(
        None, "the keypoints' names, in their order; none takes the data's"
    )
    mirrored: tuple[int, ...] | None = setting(
        None,
        "the index, from 0, that each keypoint takes in a flip; none takes the data's, or pairs "
        "the names with left and right",
        least=0,
    )
    edges: tuple[int, ...] | None = setting(
        None, "the pairs of keypoints, from 0, that pictures join; none takes the data's", least=0
    )
    labels: tuple[int, ...] | None = setting(
        None, "the classes that have keypoints, from 0; training sets it from the data", least=0
    )


@dataclass(frozen=True)
class QuantisationConfig:
    enabled: bool = setting(False, "whether training rounds weights and activations to 8 bits")
    delay: int = setting(
        100, "the steps in float before rounding starts, which find the ranges", least=1, most=2**24
    )
    momentum: float = fraction(0.99, "the momentum of the activations' moving ranges")


@dataclass(frozen=True)
class DetectionConfig:
    limit: int = setting(100, "the most detections per image", least=1)
    min_score: float = fraction(0.05, "the score below which a detection is dropped")
    nms_iou: float = fraction(0.5, "the IoU above which NMS suppresses a box of the same class")
    across_classes: bool = setting(False, "whether NMS also suppresses boxes of other classes")
    vote: bool = setting(
        False, "whether a box that NMS keeps is averaged with those of its class that overlap it"
    )
    clip_first: bool = setting(
        True, "whether boxes and proposals are clipped to the image before NMS", od_api=True
    )


@dataclass(frozen=True, eq=False)
class ModelConfig:
    """The settings under `model`.

    As `Path()` gives a `PosixPath`, `ModelConfig()` gives an instance of a subclass, which has a
    further field for each family's section. So `config.gfl.box_weight` works like any other key.
    """

    type: str = extensible("retinanet", "the kind of model")
    backbone: str = extensible("resnet50", "the network that extracts the features")
    backbone_padding: Literal["auto", "exact", "same"] = setting(
        "auto",
        "how your own backbone is padded: same also pads its unpadded layers; auto is exact in a "
        "new run",
    )
    zoo_backbone: bool = setting(
        False,
        "whether the backbone is tapped and padded as in the Object Detection API; see "
        "docs/backbones.md",
        od_api=True,
    )
    timm_backbone: bool = setting(
        False,
        "whether a MobileNet or an EfficientNet is padded, normalised and tapped as in timm; "
        "training sets it from model.weights",
    )
    atrous: bool = setting(
        False, "whether dilation keeps the one map of a two-stage model at stride 8"
    )
    backbone_width: int = setting(64, "the width of a ResNet or an hourglass; 64 is full", least=8)
    depth_multiplier: float = setting(
        1.0, "the factor on the channels of a mobile backbone or Inception v2", least=0.1, most=4
    )
    weights: str = setting(
        "auto",
        "the backbone's first weights: a hub name, pretrained:NAME, imagenet, a path or none",
    )
    pixel_mean: tuple[float, float, float] | None = setting(
        None, "what is subtracted from each channel of 0 to 255; none takes the backbone's usual"
    )
    pixel_deviation: tuple[float, float, float] | None = setting(
        None, "what each channel is divided by after model.pixel_mean is subtracted", above=0
    )
    norm: NormKind = setting(
        "auto", "the backbone's kind of norm; auto is frozen with weights, and group without"
    )
    ghost_size: int = setting(4, "the images in each group of a ghost norm", least=2)
    norm_momentum: float = fraction(0.9, "the momentum of a ghost or sync norm's moving statistics")
    frozen_stages: int | Auto = setting(
        "auto",
        "how many of the backbone's stages are not trained, the stem first; auto is 2 with weights",
        least=0,
        most=5,
    )
    trainable: tuple[str, ...] | None = setting(
        None, "the prefixes of the only layers that are trained, such as [head, backbone/stage4]"
    )
    init_from: str | None = setting(
        None, "the model to fine-tune: pretrained:NAME, a run, or another library's checkpoint"
    )
    init_averaged: bool = setting(
        False,
        "whether model.init_from takes the averaged weights of a TensorFlow checkpoint",
        od_api=True,
    )
    init_except: tuple[str, ...] | None = setting(
        None, "the prefixes of the layers that are not taken from model.init_from"
    )
    resnet: ResNetConfig = ResNetConfig()
    pyramid: PyramidConfig = PyramidConfig()
    anchors: AnchorConfig = AnchorConfig()
    keypoints: KeypointConfig = KeypointConfig()
    quantisation: QuantisationConfig = QuantisationConfig()
    detections: DetectionConfig = DetectionConfig()
    options: dict[str, str | list[str]] = open_section("a setting of your own model")

    if TYPE_CHECKING:
        # A family's section. Its reader names the type: `gfl: GflConfig = config.gfl`.
        def __getattr__(self, section: str) -> Any: ...

    def __new__(cls, *args: Any, **kwargs: Any) -> "ModelConfig":
        return object.__new__(_with_family_sections())

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle finds a class by its name, which the subclass does not have in any module.
        return ModelConfig, (), vars(self)

    def __eq__(self, other: object) -> bool:
        """Whether both describe the same model. Other families' sections have no say in that."""
        if not isinstance(other, ModelConfig):
            return NotImplemented
        compared = vars(self).keys() - self.foreign_sections()
        return all(getattr(self, name) == getattr(other, name) for name in compared)

    def foreign_sections(self) -> set[str]:
        """The sections that only other families read. A run's config.yaml leaves them out."""
        declared = model_specs.sections_of(self.type)
        if declared is None:
            return set()
        foreign = {*_OPTIONAL_SECTIONS, *model_specs.family_sections()}.difference(declared)
        if self.atrous:
            # Under any model, a dilated backbone is valid only with pyramid.enabled=false.
            foreign.discard("pyramid")
        return foreign


@cache
def _with_family_sections() -> type[ModelConfig]:
    """The subclass that knows each family's sections, and the names of all models and backbones."""
    added: list[tuple[str, Any, Any]] = [
        _choice_of("type", tuple(model_specs.models())),
        _choice_of("backbone", tuple(model_specs.backbones())),
    ]
    for name, section in model_specs.family_sections().items():
        added.append((name, section, section()))
    return make_dataclass("ModelConfig", added, bases=(ModelConfig,), frozen=True, eq=False)


def _choice_of(name: str, choices: tuple[str, ...]) -> tuple[str, Any, Any]:
    """A field of `ModelConfig` again, now taking one of these choices or a module:name."""
    declared = ModelConfig.__dataclass_fields__[name]
    return name, Literal[choices] | str, extensible(declared.default, declared.metadata["meaning"])
