"""A translated job, and how it is fitted to its first weights and to the ranks that run it."""

import math
from typing import NamedTuple

from hvd_detect.config.loading import Settings, settings_from
from hvd_detect.config.schema import Config
from hvd_detect.errors import InputError
from hvd_detect.models.backbones.specs import BACKBONES
from hvd_detect.od_api.report import Report

# The length in steps of a job that names none, and so trains until it is stopped.
NO_LIMIT = 10**9

_GHOST_SIZES = range(32, 2, -1)  # the preferred size comes first
# These lengths count real steps. The rest of a schedule follows the images seen.
_LENGTHS_IN_STEPS = ("train.steps", "optimizer.warmup_steps", "model.quantisation.delay")


class TranslatedJob(NamedTuple):
    """An old job in our settings. Its rate and lengths are those of `optimizer.reference_batch`."""

    settings: Settings
    report: Report
    path_fields: dict[str, str]  # for each key that holds a path, the field that gave the path

    def checked(self, more: Settings | None = None) -> Settings:
        """Returns the settings and any `more`, checked as if they came from a config of ours."""
        return settings_from(self.settings | (more or {}), f"{self.report.source}, as translated")


def settle_weights(settings: Settings, overrides: Settings) -> tuple[Settings, list[str]]:
    """Fits the norms and the backbone to the first weights. Returns the settings, and warnings."""
    settings = settings | {"model.weights": "none"}
    if overrides.get("model.weights") == "auto" and not has_imagenet_weights(settings):
        raise InputError(
            f"{settings['model.backbone']} has no ImageNet weights but TensorFlow's checkpoint. "
            "Name that as model.init_from, or start from scratch with model.weights=none."
        )
    if "model.weights" in overrides:
        settings.pop("model.init_from", None)
    is_from_imagenet = overrides.get("model.weights", "none") != "none"
    if is_from_imagenet:
        settings = _with_usual_backbone(settings)

    warnings = []
    overridden = settings | overrides
    if overridden.get("model.init_from"):
        # The heads' norms can be frozen too, since the checkpoint has their statistics.
        family = settings["model.type"].removeprefix("keypoint_")
        if overridden["model.norm"] == "frozen" and family in ("ssd", "centernet"):
            settings[f"model.{family}.norm"] = "frozen"
    elif not is_from_imagenet:
        if "model.weights" not in overrides:
            warning = "no checkpoint is named, so it starts from scratch."
            if has_imagenet_weights(settings):
                warning += " For ImageNet weights, add model.weights=auto."
            warnings.append(warning)
        if settings["model.norm"] == "frozen":
            settings["model.norm"] = "group"
            warnings.append("from scratch there are no statistics to freeze, so it has group norm.")
    return settings, warnings


def _with_usual_backbone(settings: Settings) -> Settings:
    """Drops the settings that would keep the backbone from fitting its ImageNet weights."""
    kept = {key: value for key, value in settings.items() if not key.startswith("model.resnet.")}
    if BACKBONES[kept["model.backbone"]].zoo_spec:
        kept.pop("model.zoo_backbone", None)
    return kept


def has_imagenet_weights(settings: Settings) -> bool:
    """Whether `model.weights=auto` has weights for the job's backbone."""
    return BACKBONES[settings["model.backbone"]].can_load_weights


def fit_batch(
    job: TranslatedJob, overrides: Settings, ranks: int, resumed: Config | None
) -> tuple[Settings, list[str]]:
    """Returns the settings that fit a pipeline's batch to the ranks, and notes for the user."""
    reference_batch = job.settings["optimizer.reference_batch"]
    # A resumed run keeps its global batch, unless the user has changed the pipeline's batch_size.
    resumed_batch = None
    if resumed and resumed.optimizer.reference_batch == reference_batch:
        resumed_batch = resumed.train.global_batch
    asked_batch = overrides.get("train.global_batch")
    per_rank = overrides.get("train.batch_per_rank")

    settings: Settings = {}
    is_raised = not (asked_batch or per_rank) and (resumed_batch or ranks) > reference_batch
    if is_raised:
        # The batch is set for each rank, so that on fewer ranks the run resumes in several passes.
        per_rank = 1
        settings["train.batch_per_rank"] = 1
        settings["train.global_batch"] = None

    if asked_batch:
        batch = asked_batch
    elif not per_rank:
        batch = reference_batch
    elif resumed_batch:
        batch = resumed_batch
    else:
        batch = sum(per_rank) if isinstance(per_rank, tuple) else per_rank * ranks

    notes = []
    if batch != reference_batch:
        settings |= _scaled_lengths(job.settings, reference_batch / batch)
        cause = ", so that each rank has an image" if is_raised else ""
        steps = (settings | overrides)["train.steps"]
        length = "" if steps in (None, NO_LIMIT) else f": {steps} steps"
        notes.append(
            f"the batch is {batch} in place of {reference_batch}{cause}. The rate is scaled with "
            f"it, and the schedule follows the images seen{length}."
        )

    if (job.settings | overrides)["model.norm"] == "ghost" and "model.ghost_size" not in overrides:
        size = ghost_size_per_rank(per_rank) if per_rank else _ghost_size_for_any_ranks(batch)
        if size:
            settings["model.ghost_size"] = size
            notes.append(
                f"batch norm spans groups of {size} images, on any number of ranks "
                "(model.ghost_size)."
            )
        else:
            settings["model.norm"] = "sync"
            notes.append(
                "batch norm spans the whole batch, which is slow on several GPUs. With a "
                "checkpoint, model.norm=frozen is faster."
            )
    return settings, notes


def ghost_size_per_rank(batch_per_rank: int | tuple[int, ...]) -> int | None:
    """Returns the largest size of a ghost norm's group that divides each rank's batch, if any."""
    divisor = math.gcd(*batch_per_rank) if isinstance(batch_per_rank, tuple) else batch_per_rank
    return next((size for size in (*_GHOST_SIZES, 2) if divisor % size == 0), None)


def _ghost_size_for_any_ranks(global_batch: int) -> int | None:
    """Returns a group size that leaves 8 groups, or else 4, so that as many ranks can share them.

    The real number of ranks has no say, since the size changes what the run learns.
    """
    for least_groups in (8, 4):
        for size in _GHOST_SIZES:
            if global_batch % size == 0 and global_batch // size >= least_groups:
                return size
    return None


def _scaled_lengths(settings: Settings, factor: float) -> Settings:
    scaled: Settings = {}
    for key in _LENGTHS_IN_STEPS:
        if key in settings:
            steps = settings[key]
            scaled[key] = steps if steps == NO_LIMIT else math.ceil(steps * factor)
    return scaled
