"""From `model.backbone` to the backbone."""

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.models.backbones.backbone import TOP_LEVEL, Backbone
from hvd_detect.models.backbones.dinov2 import Dinov2
from hvd_detect.models.backbones.efficientnet import EFFICIENTNETS, efficientnet
from hvd_detect.models.backbones.graph import Graph, GraphBackbone
from hvd_detect.models.backbones.hgnet import Hgnet
from hvd_detect.models.backbones.hgnet_sizes import HGNETS
from hvd_detect.models.backbones.hourglass import Hourglass
from hvd_detect.models.backbones.inception_v2 import inception_v2
from hvd_detect.models.backbones.keras_graph import translate
from hvd_detect.models.backbones.mobiledet import MOBILEDETS, mobiledet
from hvd_detect.models.backbones.nasnet import nasnet
from hvd_detect.models.backbones.resnet import ResNet
from hvd_detect.models.spec import BackboneUse
from hvd_detect.nn.scope import Scope


def build_backbone(scope: Scope, config: ModelConfig, use: BackboneUse = "maps") -> Backbone:
    backbone = _network(scope, config, use)
    if config.pixel_mean and config.pixel_deviation:
        backbone.pixels = backbone.pixels._replace(
            mean=config.pixel_mean, deviation=config.pixel_deviation, shift=0.0
        )
    return backbone


def _network(scope: Scope, config: ModelConfig, use: BackboneUse) -> Backbone:
    if config.has_resnet:
        return ResNet(scope, config)
    if config.backbone in HGNETS:
        return Hgnet(scope, config)
    if config.has_dinov2:
        return Dinov2(scope, config, use)
    if config.backbone == "hourglass104":
        return Hourglass(scope, config)
    graph = _graph(config, use)
    if use == "first_maps":
        graph = graph._replace(ends={n: x for n, x in graph.ends.items() if n < TOP_LEVEL})
    return GraphBackbone(scope, graph, config)


def _graph(config: ModelConfig, use: BackboneUse) -> Graph:
    if config.backbone in EFFICIENTNETS:
        return efficientnet(config)
    if config.backbone in MOBILEDETS:
        return mobiledet(config, use)
    if config.backbone == "inception_v2":
        return inception_v2(config, use)
    is_slims = config.zoo_backbone and config.backbone in ("nasnet_mobile", "nasnet_large")
    return nasnet(config, use) if is_slims else translate(config, use)
