"""What a kind of model declares, so that no other package needs to know it by name.

A spec is read before TensorFlow starts, so this module does not import it.
"""

import dataclasses
import math
import pkgutil
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args, get_type_hints

from hvd_detect.config import values
from hvd_detect.config.keys import updated
from hvd_detect.config.model_schema import ModelConfig, Targets
from hvd_detect.config.schema import Config
from hvd_detect.errors import InputError, suggestion
from hvd_detect.models.backbones.specs import BackboneUse, backbone_of

if TYPE_CHECKING:
    from hvd_detect.nn.scope import Scope

ExportFormat = Literal["saved_model", "onnx", "litert"]
# The formats for a model that LiteRT cannot run well, such as one that pools regions.
NOT_LITERT: tuple[ExportFormat, ...] = ("saved_model", "onnx")


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """A kind of model, which `model.type` names.

    title: how a run's opening lines call it.
    build: makes the `Model` from a scope, the `model` settings and the number of classes.
    options: a dataclass whose fields are the keys `model.options.*`.
    targets: what it learns from and is scored on: boxes, masks, keypoints or classes.
    exports: the formats that it can be written in.
    sections: the sections under `model` that it reads, besides `resnet`, `quantisation` and
        `detections`. A run's config.yaml holds only these, and a key of another gets a warning.
        None stands for all of them.
    """

    title: str
    build: Callable[["Scope", ModelConfig, int], Any]
    options: type | None = None
    targets: Targets = "boxes"
    exports: tuple[ExportFormat, ...] = get_args(ExportFormat)
    sections: tuple[str, ...] | None = None

    # The dataclass of each section that this family adds under `model`.
    defines: ClassVar[Mapping[str, type]] = {}
    # The architecture in TensorFlow's checkpoints whose heads are this model's.
    zoo_heads: ClassVar[Literal["ssd", "centernet", "faster_rcnn", "slim"] | None] = None

    def __post_init__(self) -> None:
        if self.targets not in get_args(Targets):
            raise ValueError(f"targets must be one of {get_args(Targets)}, not {self.targets!r}")
        if not (self.options is None or dataclasses.is_dataclass(self.options)):
            raise ValueError(f"options must be a dataclass, not {self.options!r}")
        if not isinstance(self.sections, tuple | None):
            raise ValueError(f"sections must be a tuple of names, not {self.sections!r}")

    def describe(self, config: ModelConfig) -> str:
        """The model's name in a run's opening lines."""
        return self.title

    def norms(self, config: ModelConfig) -> dict[str, str]:
        """Each key of `config` that chooses a kind of norm, with that kind."""
        return {"norm": config.norm}

    def backbone_use(self, config: ModelConfig) -> BackboneUse:
        """Which of the backbone's maps the model reads."""
        return "last_map" if self.targets == "classes" else "maps"

    def has_anchors(self, config: ModelConfig) -> bool:
        """Whether `model.anchors` sizes its anchors."""
        return False

    def most_detections(self, config: ModelConfig) -> int:
        """The most detections that the model can give for an image."""
        return config.detections.limit

    def has_plain_convolutions(self, config: ModelConfig) -> bool:
        """Whether no convolution is depthwise. On a CPU, only such a model gains from bfloat16."""
        return backbone_of(config).has_plain_convolutions

    def unread_keys(self, config: ModelConfig) -> set[str]:
        """The keys of its own sections that the model does not read with these settings.

        They are written without `model.`, and a section's name stands for all of its keys.
        """
        return set()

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
        augment = config.data.augment
        if backbone_of(config.model).has_one_map and self.backbone_use(config.model) != "centres":
            raise InputError("an hourglass gives one map, at stride 4. Use model.type=centernet.")
        if augment.copy_paste and self.targets != "masks":
            raise InputError(
                f"data.augment.copy_paste cuts objects out by their masks, and {self.title} reads "
                "none. Set it to 0, or use model.type=mask_gfl or mask_rcnn."
            )
        if (augment.mosaic or augment.mixup) and self.targets == "classes":
            raise InputError(
                "an image that is made of several has no one class. For a classifier, set "
                "data.augment.mosaic and mixup to 0."
            )

    def resolve(self, config: ModelConfig, source: ModelConfig | None) -> ModelConfig:
        """Settles the model's own settings. `source` is the model that it is fine-tuned from.

        Each option is written out, so that a later change of its default leaves the run alone.
        """
        # The second round parses the defaults too, so that 2 and 2.0 are written alike.
        return self._with_all_options(self._with_all_options(config))

    def _with_all_options(self, config: ModelConfig) -> ModelConfig:
        options = self.parse_options(config)
        names = [field.name for field in _fields(self.options)]
        texts = {name: values.as_text(getattr(options, name)) for name in names}
        return dataclasses.replace(config, options=texts)

    def parse_options(self, config: ModelConfig) -> Any:
        """`model.options.*`, as an instance of the dataclass."""
        known = {field.name: field for field in _fields(self.options)}
        parsed = {}
        for name, text in config.options.items():
            if name not in known:
                raise InputError(
                    f"{self.title} has no model.options.{name}.{suggestion(name, known)} "
                    f"It has: {', '.join(known) or 'no options'}."
                )
            kind = get_type_hints(self.options)[name]
            default = known[name].default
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
        if self.options is None:
            return None
        try:
            return self.options(**parsed)
        except (TypeError, ValueError) as error:
            raise InputError(f"model.options: {error}") from error


def builder(name: str) -> Callable[..., Any]:
    """A spec's `build` for a module:Class under models/. It imports TensorFlow only when called."""

    def build(scope: "Scope", config: ModelConfig, classes: int) -> Any:
        return pkgutil.resolve_name(f"{__package__}.{name}")(scope, config, classes)

    return build


def keys_of(section: str, *names: str) -> set[str]:
    """Those keys of a section, as `unread_keys` gives them."""
    return {f"{section}.{name}" for name in names}


def other_keys(config: ModelConfig, section: str, *names: str) -> set[str]:
    """All keys of a section but those, as `unread_keys` gives them."""
    every = [field.name for field in dataclasses.fields(getattr(config, section))]
    return keys_of(section, *every) - keys_of(section, *names)


def unread_by_pyramid(config: ModelConfig) -> set[str]:
    """The keys of `model.pyramid` that belong to another kind of pyramid than the chosen one."""
    if config.pyramid.type == "bifpn":
        return keys_of("pyramid", "chained", "smooth_top")
    unread = keys_of("pyramid", "repeats", "fusion")
    if config.pyramid.chained:
        unread.add("pyramid.smooth_top")
    return unread


def unread_without_nms(config: ModelConfig) -> set[str]:
    """The keys of `model.detections` that a model without NMS within a class does not read."""
    if config.detections.across_classes:
        return keys_of("detections", "clip_first", "vote")
    return keys_of("detections", "clip_first", "vote", "nms_iou")


def resolve_norm(section: str, config: ModelConfig, source: ModelConfig | None) -> ModelConfig:
    """Settles a section's `norm`, which is that of the layers after the backbone."""
    if getattr(config, section).norm != "auto":
        return config
    # A new layer has no statistics to freeze, and a trained one keeps the kind that it has.
    has_statistics = config.norm != "frozen"
    if source:
        has_statistics = getattr(source, section).norm != "group"
    return updated(config, {f"{section}.norm": config.norm if has_statistics else "group"})


def _fields(options: type | None) -> list[dataclasses.Field[Any]]:
    if options is None:
        return []
    return [field for field in dataclasses.fields(options) if field.init]
