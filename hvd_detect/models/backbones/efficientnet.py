"""EfficientNet B0 to B7 (Tan and Le, 2019), without its last convolution."""

import math

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.models.backbones.backbone import IMAGENET, norm_spec
from hvd_detect.models.backbones.graph import INPUT, Graph, GraphBackbone
from hvd_detect.models.backbones.mobile_blocks import MobileBlocks, divisible
from hvd_detect.models.backbones.specs import BackboneUse
from hvd_detect.nn.layers import silu
from hvd_detect.nn.scope import Scope

# Factors on B0's widths and depths.
_SCALES = [(1, 1), (1, 1.1), (1.1, 1.2), (1.2, 1.4), (1.4, 1.8), (1.6, 2.2), (1.8, 2.6), (2, 3.1)]
EFFICIENTNETS = {f"efficientnet_b{number}": each for number, each in enumerate(_SCALES)}
# The width, the depth, the window, the first stride, and the level that the stack ends.
_STACKS = [
    (16, 1, 3, 1, None),
    (24, 2, 3, 2, 2),
    (40, 2, 5, 2, 3),
    (80, 3, 3, 2, None),
    (112, 3, 5, 1, 4),
    (192, 4, 5, 2, None),
    (320, 1, 3, 1, 5),
]
_LAST_DROP_RATE = 0.2


def build(scope: Scope, config: ModelConfig, use: BackboneUse) -> GraphBackbone:
    return GraphBackbone(scope, efficientnet(config), config, use)


def efficientnet(config: ModelConfig) -> Graph:
    wider, deeper = EFFICIENTNETS[config.backbone]
    net, ends = MobileBlocks(norm_spec(config, 1e-3), silu), {}
    depths = [math.ceil(depth * deeper) for _, depth, *_ in _STACKS]
    x = net.conv("conv", INPUT, divisible(32 * wider), 3, 2, silu)
    for stack, (width, least_depth, size, stride, level) in enumerate(_STACKS):
        expansion = 6 if stack else 1
        for number in range(depths[stack]):
            name, window = f"stack{stack}/block{number}", (size, 1 if number else stride)
            y = net.inverted(name, x, divisible(width * wider), window, expansion, x.channels // 4)
            rate = _LAST_DROP_RATE * (sum(depths[:stack]) + number) / sum(depths)
            x = net.residual(name, x, y, rate) if number else y
            # The Object Detection API taps every size at the block where B0's stack ends.
            if level and (number < least_depth or not config.zoo_backbone):
                ends[level] = x.name
    return Graph(net.nodes, ends, IMAGENET)
