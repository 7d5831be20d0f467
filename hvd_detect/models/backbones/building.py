"""From `model.backbone` to the backbone."""

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.models.backbones.backbone import Backbone
from hvd_detect.models.backbones.specs import BackboneUse, backbone_of
from hvd_detect.nn.scope import Scope


def build_backbone(scope: Scope, config: ModelConfig, use: BackboneUse = "maps") -> Backbone:
    return backbone_of(config).build(scope, config, use)
