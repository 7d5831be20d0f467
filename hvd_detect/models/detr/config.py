"""The settings and the specs of DETR and D-FINE."""

from dataclasses import dataclass
from typing import Any, ClassVar

from hvd_detect.config.model_schema import ModelConfig, NormKind
from hvd_detect.config.schema import Config
from hvd_detect.config.values import fraction, setting
from hvd_detect.errors import InputError
from hvd_detect.models.detr.recipes import detr_recipe, dfine_recipe
from hvd_detect.models.spec import (
    NOT_LITERT,
    ModelSpec,
    builder,
    other_keys,
    resolve_norm,
    unread_without_nms,
)


@dataclass(frozen=True)
class SetPredictionConfig:
    """The settings that `model.detr` and `model.dfine` share."""

    width: int = setting(256, "the width of a query", least=8)
    heads: int = setting(8, "the heads of each attention layer", least=1)
    mlp_width: int = setting(2048, "the width of the MLP in each transformer layer", least=1)
    decoder_layers: int = setting(6, "the depth of the decoder", least=1)
    queries: int = setting(100, "the queries, and so the most objects found in an image", least=1)
    class_weight: float = setting(1.0, "the weight of the classification loss", least=0)
    box_weight: float = setting(
        5.0, "the weight of the boxes' L1 distance, in the loss and in the matching", least=0
    )
    giou_weight: float = setting(
        2.0, "the weight of the boxes' GIoU, in the loss and in the matching", least=0
    )


@dataclass(frozen=True)
class DetrConfig(SetPredictionConfig):
    encoder_layers: int = setting(6, "the depth of the encoder", least=0)
    dropout: float = setting(0.1, "the dropout on each layer's residual branch", least=0, most=0.95)
    background_weight: float = fraction(
        0.1, "the weight of an unmatched query in the classification loss"
    )


@dataclass(frozen=True)
class DFineConfig(SetPredictionConfig):
    mlp_width: int = setting(1024, "the width of the MLP in each decoder layer", least=1)
    decoder_layers: int = setting(3, "the depth of the decoder", least=1)
    queries: int = setting(300, "the most cells that become queries", least=1)
    neck_mlp_width: int = setting(
        1024, "the width of the MLP in the neck's transformer layer", least=1
    )
    fusion_width: int = setting(64, "the width of the neck's branches that merge two maps", least=2)
    fusion_blocks: int = setting(1, "the depth of the neck's branches that merge two maps", least=0)
    norm: NormKind = setting(
        "auto", "the neck's norm; auto is model.norm, or group if that is frozen"
    )
    points: tuple[int, ...] | None = setting(
        None,
        "the points that an attention head samples on each map; none is 3, 6 and 3, or 12 shared "
        "evenly",
        least=1,
    )
    bins: int = setting(33, "the bins of each edge's distribution; an odd number", least=5)
    spread: float = setting(
        4.0, "how closely the bins crowd around the first box's edge; larger is closer", above=0
    )
    denoising: int = setting(100, "the pairs of queries that start from noisy true boxes", least=1)
    edge_weight: float = setting(0.15, "the weight of the edge distributions' loss", least=0)
    distillation_weight: float = setting(
        1.5, "the weight of the loss by which each layer learns the last layer's bins", least=0
    )

    def points_on(self, maps: int) -> tuple[int, ...]:
        """How many points an attention head samples on each of that many maps."""
        if self.points:
            return self.points
        return (3, 6, 3) if maps == 3 else (12 // maps,) * maps


class DetrSpec(ModelSpec):
    defines: ClassVar = {"detr": DetrConfig}

    def most_detections(self, config: ModelConfig) -> int:
        return min(config.detections.limit, config.detr.queries)

    def fine_tuning(self, config: ModelConfig) -> dict[str, Any]:
        return detr_recipe()

    def unread_keys(self, config: ModelConfig) -> set[str]:
        return unread_without_nms(config)

    def validate(self, config: Config) -> None:
        super().validate(config)
        _validate_transformer(config.model, "detr", {"detr.width": config.model.detr.width})


class DFineSpec(ModelSpec):
    defines: ClassVar = {"dfine": DFineConfig}

    def norms(self, config: ModelConfig) -> dict[str, str]:
        return super().norms(config) | {"dfine.norm": config.dfine.norm}

    def most_detections(self, config: ModelConfig) -> int:
        return min(config.detections.limit, config.dfine.queries)

    def has_plain_convolutions(self, config: ModelConfig) -> bool:
        return False

    def fine_tuning(self, config: ModelConfig) -> dict[str, Any]:
        return dfine_recipe(config)

    def unread_keys(self, config: ModelConfig) -> set[str]:
        return other_keys(config, "pyramid", "channels", "min_level") | unread_without_nms(config)

    def validate(self, config: Config) -> None:
        super().validate(config)
        dfine: DFineConfig = config.model.dfine
        pyramid = config.model.pyramid
        widths = {"dfine.width": dfine.width, "pyramid.channels": pyramid.channels}
        _validate_transformer(config.model, "dfine", widths)
        if dfine.bins % 2 == 0:
            raise InputError("model.dfine.bins must be odd, so that one lies on the edge.")
        maps = 5 - pyramid.min_level + 1
        if len(dfine.points_on(maps)) != maps:
            raise InputError(
                f"model.dfine.points takes a number for each of the {maps} maps from "
                "model.pyramid.min_level to 5."
            )

    def resolve(self, config: ModelConfig, source: ModelConfig | None) -> ModelConfig:
        return resolve_norm("dfine", config, source)


def _validate_transformer(config: ModelConfig, section: str, widths: dict[str, int]) -> None:
    """`widths` are those, by key, that the attention of that section works on."""
    heads = getattr(config, section).heads
    for key, width in widths.items():
        if width % heads or width % 4:
            raise InputError(f"model.{key} must be a multiple of 4 and of model.{section}.heads.")
    if config.quantisation.enabled:
        raise InputError("a transformer cannot be quantised here. Use ssd, retinanet or gfl.")


DETR = DetrSpec("DETR", builder("detr.detr:Detr"), exports=NOT_LITERT, sections=("detr",))
DFINE = DFineSpec("D-FINE", builder("detr.dfine:DFine"), sections=("pyramid", "dfine"))
