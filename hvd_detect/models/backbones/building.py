"""From `model.backbone` to the backbone."""

from hvd_detect.config.schema import ModelConfig
from hvd_detect.models.backbones.backbone import Backbone
from hvd_detect.models.backbones.dinov2 import Dinov2
from hvd_detect.models.backbones.graph import GraphBackbone
from hvd_detect.models.backbones.hgnet import Hgnet
from hvd_detect.models.backbones.hgnet_sizes import HGNETS
from hvd_detect.models.backbones.inception_v2 import inception_v2
from hvd_detect.models.backbones.keras_graph import translate
from hvd_detect.models.backbones.resnet import ResNet
from hvd_detect.models.spec import BackboneUse
from hvd_detect.nn.scope import Scope


def build_backbone(scope: Scope, config: ModelConfig, use: BackboneUse = "maps") -> Backbone:
    if config.has_resnet:
        return ResNet(scope, config)
    if config.backbone in HGNETS:
        return Hgnet(scope, config)
    if config.has_dinov2:
        return Dinov2(scope, config, use)
    graph = inception_v2(config) if config.backbone == "inception_v2" else translate(config, use)
    return GraphBackbone(scope, graph, config)
