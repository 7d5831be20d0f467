"""A whole config, and the settings of its data, training, optimizer and scoring."""

from dataclasses import dataclass
from typing import Literal

from hvd_detect.config.fields import (
    MODULE_AND_NAME,
    Auto,
    extensible,
    fraction,
    open_section,
    setting,
)
from hvd_detect.config.model_schema import ModelConfig

Precision = Literal["float32", "bfloat16", "float16"]


@dataclass(frozen=True)
class WindowConfig:
    chance: float = fraction(0.0, "of a crop to a random window, which is then resized to fit")
    area: tuple[float, float] = setting((0.1, 1.0), "its part of the image", above=0, most=1)
    aspect: tuple[float, float] = setting((0.75, 1.33), "its width over its height", above=0)
    covered: float = fraction(1.0, "the part of some object that it must hold")


@dataclass(frozen=True)
class AugmentConfig:
    flip: float = fraction(0.5, "chance of a left-right flip")
    vertical_flip: float = fraction(0.0, "chance of an upside-down flip")
    scale: tuple[float, float] = setting(
        (1.0, 1.0), "range of the zoom; what outgrows the image is cut off", above=0, most=8
    )
    crop: float = setting(1.0, "least fraction of each side that a crop keeps", above=0, most=1)
    ssd_crop: bool = setting(False, "SSD's random crop, stretched to fill the image")
    colour: float = fraction(0.0, "largest change of brightness, contrast and saturation")
    hue: float = setting(0.0, "largest turn of the hue, in full circles", least=0, most=0.5)
    brightness: float = fraction(0.0, "largest part of the range that is added or taken away")
    contrast: tuple[float, float] = setting((1.0, 1.0), "range of a factor on it", least=0)
    saturation: tuple[float, float] = setting((1.0, 1.0), "range of a factor on it", least=0)
    quarter_turn: float = fraction(0.0, "chance of a quarter turn to the left")
    window: WindowConfig = WindowConfig()
    pad: tuple[int, int] = setting((0, 0), "most pixels added to the height and width", least=0)
    square_crop: tuple[float, float] | None = setting(
        None, "range of a square window's side, in longer sides of the image", above=0, most=8
    )
    square_zoom: tuple[float, float] | None = setting(
        None, "large-scale jitter: range of the zoom within a square", least=0.05, most=8
    )
    mosaic: float = fraction(0.0, "chance of a mosaic of four images")
    copy_paste: float = fraction(0.0, "chance that another image's masked objects are pasted in")
    mixup: float = fraction(0.0, "chance that another image is laid over this one")
    heavy_until: float = fraction(0.85, "the fraction of the run after which those three stop")
    rotation: float = setting(0.0, "largest rotation, in degrees", least=0, most=180)
    shear: float = setting(0.0, "largest shear, in degrees", least=0, most=30)
    zoom_out: float = setting(
        1.0, "half of the images shrink by up to this factor", least=1, most=8
    )
    blur: float = fraction(0.0, "chance of a slight blur")


@dataclass(frozen=True)
class ResizeConfig:
    method: Literal["centred", "corner"] = setting(
        "centred", "corner: TensorFlow 1's bilinear, without antialiasing or rounding"
    )
    padding: int = setting(114, "the grey of the padding", least=0, most=255)
    square: bool = setting(False, "every canvas is data.size wide and high")


DataFormat = Literal[
    "auto", "coco", "voc", "yolo", "tfrecord", "csv", "makesense", "open_images", "cvat", "labelme",
    "supervisely", "kitti", "visdrone", "dota", "folders",
]  # fmt: skip


@dataclass(frozen=True)
class DataConfig:
    path: str | None = setting(None, "a dataset folder, an annotation file or shapes (--data)")
    more: tuple[str, ...] | None = setting(None, "further datasets (a repeated --data)")
    val: str | None = setting(None, "validation data, if not found in those (--val)")
    more_val: tuple[str, ...] | None = setting(None, "further validation data (a repeated --val)")
    label_map: str | None = setting(None, "TFRecords' .pbtxt or YOLO's names, if not near them")
    format: DataFormat = setting("auto", "which labels to read, where a folder has several kinds")
    exif: Literal["auto", "apply", "ignore"] = setting(
        "auto", "whether the labeller saw photographs turned as their EXIF says"
    )
    yolo_points: Literal["auto", "polygon", "landmarks"] = setting(
        "auto", "what a YOLO line with more than four coordinates holds"
    )
    keypoints: bool = setting(
        False, "take COCO's person_keypoints, or shapes with keypoints; such a model sets it"
    )
    crowds: Literal["ignore", "learn"] = setting("ignore", "learn takes each crowd for one object")
    holdout: float = setting(0.1, "fraction held out when there is no such data", least=0, most=0.9)
    max_unreadable: float = fraction(0.05, "fraction of images that may fail in mid-run; 0: none")
    rename: dict[str, str] = open_section("a class's new name; classes with one name are merged")
    leave_out: tuple[str, ...] | None = setting(None, "classes that are not learnt or scored")
    repeat_below: float = fraction(
        0.0, "classes in less than this fraction of the images are repeated, as in LVIS"
    )
    size: int = setting(640, "longer side, in pixels", least=32)
    short_side: int | None = setting(None, "shorter side; size then caps the longer", least=32)
    stretch: bool = setting(False, "resize to exactly size wide and short_side (or size) high")
    tile: int | None = setting(
        None, "larger images are cut into tiles of this side, and each is resized", least=32
    )
    tile_overlap: float = setting(0.25, "least fraction that neighbours share", least=0.1, most=0.9)
    buckets: int = setting(4, "most canvas shapes, besides one that holds all", least=1, most=16)
    resize: ResizeConfig = ResizeConfig()
    augment: AugmentConfig = AugmentConfig()
    transforms: tuple[str, ...] | None = extensible(None, "your own augmentation, after augment")


@dataclass(frozen=True)
class TrainConfig:
    recipe: Literal["fixed", "from_data", "fine_tune"] = setting(
        "fixed", "chooses the settings that are not given: as auto_small does, or as auto does"
    )
    epochs: float | None = setting(12.0, "length of the run; drops steps", above=0)
    steps: int | None = setting(None, "length of the run; drops epochs", least=1)
    batch_per_rank: int | tuple[int, ...] | None = setting(
        4, "images per rank and step, or a list with one per rank; drops global_batch", least=1
    )
    global_batch: int | None = setting(None, "images per step; drops batch_per_rank", least=1)
    micro_batch: int | None = setting(None, "gradient accumulation: most images per pass", least=1)
    seed: int = setting(0, "decides new weights, order and augmentation", least=0, most=2**32 - 1)
    precision: Precision | Auto = setting(
        "auto", "of activations; auto is 16 bits where it is fast"
    )
    xla: bool | Auto = setting("auto", "compile the forward and backward pass; auto is on GPUs")
    allreduce: Literal["ring", "auto"] = setting("ring", "auto leaves it to MPI or NCCL")
    allreduce_precision: Literal["float32", "float16", "auto"] = setting(
        "auto", "float16 halves the bytes; auto takes it for a new run in mixed precision"
    )
    overlap: bool = setting(
        True, "sum gradients during the backward pass; false sums them all at once, after it"
    )
    log_every: int = setting(20, "steps between progress lines", least=1)
    checkpoint_every: int = setting(1000, "steps between checkpoints; 0: only the last", least=0)
    checkpoint_seconds: float = setting(
        600.0, "longest time between checkpoints; 0 turns it off", least=0
    )
    keep_checkpoints: int = setting(3, "newest checkpoints kept, besides the best", least=1)
    eval_every: int | Auto = setting(
        "auto", "steps between evaluations; auto: about ten in a run; 0: none", least=0
    )
    patience: int | None = setting(
        None, "early stopping: evaluations in a row without a better score", least=1
    )
    check_every: int = setting(500, "steps between comparisons of the replicas", least=1)
    balance: bool = setting(False, "divide the global batch by each rank's measured speed")
    stall_seconds: float = setting(
        300.0, "how long a collective may wait for a frozen or stuck rank", least=2, most=1e6
    )
    slow_work_seconds: float = setting(
        3600.0, "limit on one download, indexing, compilation, save or scoring", least=2
    )
    loggers: tuple[str, ...] | None = setting(
        None,
        "mlflow, wandb or your own, told of each record on rank 0",
        pattern=f"mlflow|wandb|{MODULE_AND_NAME}",
    )


@dataclass(frozen=True)
class OptimizerConfig:
    type: Literal["sgd", "adamw", "adam", "rmsprop", "muon"] = setting("adamw", "the update rule")
    learning_rate: float = setting(2e-4, "the rate at reference_batch", above=0)
    reference_batch: int = setting(8, "the global batch that the rate was tuned for", least=1)
    scaling: Literal["linear", "sqrt", "none"] = setting("linear", "how the rate follows the batch")
    scaling_limit: int | None = setting(
        None, "the global batch beyond which the rate grows no further", least=1
    )
    warmup_steps: int = setting(100, "steps over which the rate rises from zero", least=0)
    warmup_from: float | None = setting(None, "the first step's fraction of the rate", least=0)
    decay: Literal["cosine", "linear", "step", "exponential", "none"] = setting(
        "cosine", "how the rate falls"
    )
    decay_start: float = setting(0.0, "steps at reference_batch before the decay begins", least=0)
    decay_end: float | None = setting(None, "the same for its end; none: the run's", above=0)
    decay_to: float = setting(0.0, "the least fraction of the rate that it falls to", least=0)
    factor_steps: tuple[float, ...] | None = setting(
        None, "steps at reference_batch from which each of factors holds", least=0
    )
    factors: tuple[float, ...] | None = setting(None, "on the rate, beside any decay", least=0)
    decay_at: tuple[float, ...] = fraction((0.667, 0.889), "step decay: fractions of the run")
    decay_steps: float = setting(1e4, "exponential decay: its period at reference_batch", above=0)
    staircase: bool = setting(True, "exponential decay: only after each whole period")
    decay_factor: float = setting(
        0.1, "the factor at each of those fractions, or over each period", least=0
    )
    momentum: float = setting(0.9, "the momentum, or Adam's first beta", least=0, most=0.999)
    beta2: float = setting(0.999, "Adam's second beta", least=0, most=0.99999)
    adam_epsilon: float = setting(1e-8, "added to the root of Adam's second moment", above=0)
    rmsprop_decay: float = setting(0.9, "of RMSProp's mean square", least=0, most=0.99999)
    rmsprop_epsilon: float = setting(1.0, "added to that, under the root", above=0)
    weight_decay: float = setting(1e-4, "on kernels: L2, but decoupled for AdamW and Muon", least=0)
    ema_decay: float = setting(
        0.0, "of a moving average of the weights, which is scored; 0: none", least=0, most=0.999999
    )
    clip_norm: float = setting(10.0, "largest global gradient norm; 0 turns it off", least=0)
    rate_factors: dict[str, float] = open_section(
        "a factor on the rate of the backbone, or of layers whose names start so", least=0
    )
    weight_decays: dict[str, float] = open_section("their own weight_decay, likewise", least=0)


@dataclass(frozen=True)
class ScoringConfig:
    limit: int | None = setting(
        None,
        "detections scored per image and class; none: the model's limit, at least 100",
        least=10,
    )
    sigmas: tuple[float, ...] | None = setting(
        None, "each keypoint's tolerance; none: COCO's for its 17, and otherwise 0.05", above=0
    )


@dataclass(frozen=True)
class Config:
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    scoring: ScoringConfig = ScoringConfig()
