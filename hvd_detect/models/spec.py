"""What a kind of model declares, so that no other package needs to know it by name.

A spec is read before TensorFlow starts, so this module does not import it.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args, get_type_hints

from hvd_detect.config import values
from hvd_detect.config.model_schema import ModelConfig, Targets
from hvd_detect.config.schema import Config
from hvd_detect.errors import InputError, suggestion

if TYPE_CHECKING:
    from hvd_detect.models.model import Model
    from hvd_detect.nn.scope import Scope

ExportFormat = Literal["saved_model", "onnx", "litert"]
# What a model reads of its backbone:
#   maps        the end of each stage, lined up with the image
#   wide_maps   the same, but at stride 16 a MobileNet's next expansion, as SSD has it
#   centres     the same, but where CenterNet has them
#   first_maps  only those up to stride 16
#   regions     those, and the last stage as a box head
#   last_map    only the last, which need not line up with the image
BackboneUse = Literal["maps", "wide_maps", "centres", "first_maps", "regions", "last_map"]


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """A kind of model, which `model.type` names.

    title: how a run's opening lines call it.
    build: makes the `Model` from a scope, the `model` settings and the number of classes.
    options: a dataclass whose fields are the keys `model.options.*`.
    targets: what it learns from and is scored on: boxes, masks, keypoints or classes.
    exports: the formats that it can be written in.
    """

    title: str
    build: Callable[["Scope", ModelConfig, int], "Model"]
    options: type | None = None
    targets: Targets = "boxes"
    exports: tuple[ExportFormat, ...] = get_args(ExportFormat)

    # The architecture in TensorFlow's checkpoints whose heads are this model's.
    zoo_heads: ClassVar[Literal["ssd", "centernet", "faster_rcnn", "slim"] | None] = None

    def __post_init__(self) -> None:
        if self.targets not in get_args(Targets):
            raise ValueError(f"targets must be one of {get_args(Targets)}, not {self.targets!r}")
        if not (self.options is None or dataclasses.is_dataclass(self.options)):
            raise ValueError(f"options must be a dataclass, not {self.options!r}")

    def describe(self, config: ModelConfig) -> str:
        return self.title

    def norms(self, config: ModelConfig) -> dict[str, str]:
        """Each key of `config` that chooses a kind of norm, with that kind."""
        return {"norm": config.norm}

    def backbone_use(self, config: ModelConfig) -> BackboneUse:
        return "last_map" if self.targets == "classes" else "maps"

    def has_anchors(self, config: ModelConfig) -> bool:
        """Whether `model.anchors` sizes its anchors."""
        return False

    def most_detections(self, config: ModelConfig) -> int:
        return config.detections.limit

    def has_plain_convolutions(self, config: ModelConfig) -> bool:
        """Whether none is depthwise. On a CPU, only such a model gains from bfloat16."""
        return config.has_resnet

    def fine_tuning(self, config: ModelConfig) -> dict[str, Any]:
        """The settings with which a COCO-trained model of this kind learns a small set."""
        return {
            "optimizer.type": "sgd",
            "optimizer.learning_rate": 0.005,
            "optimizer.reference_batch": 8,
            "optimizer.scaling": "sqrt",
            "train.epochs": 12.0,
            "train.batch_per_rank": 4,
        }

    def validate(self, config: Config) -> None:
        """Raises if the model cannot work with these settings."""
        self.parse_options(config.model)
        if config.model.backbone == "hourglass104" and self.backbone_use(config.model) != "centres":
            raise InputError("an hourglass gives one map, at stride 4. Use model.type=centernet.")
        if config.data.augment.copy_paste and self.targets != "masks":
            raise InputError(
                f"data.augment.copy_paste cuts objects out by their masks, and {self.title} reads "
                "none. Set it to 0, or use model.type=mask_gfl or mask_rcnn."
            )
        if (config.data.augment.mosaic or config.data.augment.mixup) and self.targets == "classes":
            raise InputError(
                "an image that is made of several has no one class. For a classifier, set "
                "data.augment.mosaic and mixup to 0."
            )

    def resolve(self, config: ModelConfig, source: ModelConfig | None) -> ModelConfig:
        """Settles the model's own settings. `source` is the model that it is fine-tuned from.

        Each option is written out, so that a later change of its default leaves the run alone.
        """
        # The second round parses the defaults too, so that 2 and 2.0 are written alike.
        for _ in range(2):
            options = self.parse_options(config)
            given = {x.name: getattr(options, x.name) for x in _fields(self.options)}
            texts = {name: values.as_text(value) for name, value in given.items()}
            config = dataclasses.replace(config, options=texts)
        return config

    def parse_options(self, config: ModelConfig) -> Any:
        """`model.options.*`, as an instance of the dataclass."""
        known, parsed = {field.name: field for field in _fields(self.options)}, {}
        for name, text in config.options.items():
            if name not in known:
                raise InputError(
                    f"{self.title} has no model.options.{name}.{suggestion(name, known)} "
                    f"It has: {', '.join(known) or 'no options'}."
                )
            kind, default = get_type_hints(self.options)[name], known[name].default
            if default in ((), "", math.inf, -math.inf) and text == values.as_text(default):
                # A typed value may not be empty or infinite, but a default may.
                continue
            try:
                parsed[name] = values.parse(text, kind, known[name].metadata)
            except ValueError as error:
                raise InputError(f"model.options.{name} {error}") from None
            except KeyError:
                raise InputError(
                    f"model.options.{name} is a {kind}, which a config cannot hold. Make it a "
                    "number, a bool, text, a Literal or a tuple of one of those."
                ) from None
        try:
            return self.options and self.options(**parsed)
        except (TypeError, ValueError) as error:
            raise InputError(f"model.options: {error}") from error


def _fields(options: type | None) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(options) if field.init] if options else []
