"""A translated job, and how it is fitted to its weights and to the ranks that run it."""

import math
from typing import NamedTuple

from hvd_detect.config import validation
from hvd_detect.config.loading import Settings, settings_from
from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.config.schema import Config
from hvd_detect.errors import InputError
from hvd_detect.od_api.report import Report

NO_LIMIT = 10**9  # steps

_GHOST_SIZES = range(32, 2, -1)


class Job(NamedTuple):
    """A translated job. Its rate and lengths are those of `optimizer.reference_batch`."""

    settings: Settings
    report: Report
    fields: dict[str, str]  # for each key that holds a path, where the user wrote it

    def checked(self, more: Settings | None = None) -> Settings:
        """The settings, checked as if they were read from a config of ours."""
        return settings_from(self.settings | (more or {}), f"{self.report.source}, as translated")


def settle_weights(settings: Settings, overrides: Settings) -> tuple[Settings, list[str]]:
    """The first weights decide what a frozen norm and a ResNet can be. Also returns warnings."""
    settings, notes = settings | {"model.weights": "none"}, []
    from_imagenet = overrides.get("model.weights", "none") != "none"
    if overrides.get("model.weights") == "auto" and not has_imagenet_weights(settings):
        raise InputError(
            f"{settings['model.backbone']} has no ImageNet weights but TensorFlow's checkpoint. "
            "Name that as model.init_from, or start from scratch with model.weights=none."
        )
    if "model.weights" in overrides:
        settings.pop("model.init_from", None)
    if from_imagenet:
        settings = {k: v for k, v in settings.items() if not k.startswith("model.resnet.")}
        if settings["model.backbone"].startswith("nasnet"):
            settings.pop("model.zoo_backbone", None)
    if (settings | overrides).get("model.init_from"):
        section = settings["model.type"].removeprefix("keypoint_")
        if (settings | overrides)["model.norm"] == "frozen" and section in ("ssd", "centernet"):
            settings[f"model.{section}.norm"] = "frozen"
    elif not from_imagenet:
        offer = " For ImageNet weights, add model.weights=auto."
        if "model.weights" not in overrides:
            offer = offer if has_imagenet_weights(settings) else ""
            notes.append(f"no checkpoint is named, so it starts from scratch.{offer}")
        if settings["model.norm"] == "frozen":
            settings["model.norm"] = "group"
            notes.append("from scratch there are no statistics to freeze, so it has group norm.")
    return settings, notes


def has_imagenet_weights(settings: Settings) -> bool:
    return validation.has_imagenet_weights(ModelConfig(backbone=settings["model.backbone"]))


def fit_batch(
    job: Job, overrides: Settings, ranks: int, resumed: Config | None
) -> tuple[Settings, list[str]]:
    """The settings that fit a pipeline's global batch to the ranks, and notes for the user."""
    reference, settings = job.settings["optimizer.reference_batch"], Settings()
    if resumed and resumed.optimizer.reference_batch != reference:
        resumed = None
    kept, per_rank = resumed and resumed.train.global_batch, overrides.get("train.batch_per_rank")
    asked = overrides.get("train.global_batch")
    if not (asked or per_rank) and (kept or ranks) > reference:
        # By rank, so that on fewer ranks it resumes in several passes.
        per_rank = 1
        settings |= {"train.batch_per_rank": 1, "train.global_batch": None}
    batches = per_rank if isinstance(per_rank, tuple) else (per_rank or 0,) * ranks
    batch = asked or (per_rank and (kept or sum(batches))) or reference
    notes = []
    if batch != reference:
        settings |= _lengths(job.settings, reference / batch)
        cause = ", so that each rank has an image" if "train.batch_per_rank" in settings else ""
        steps = (settings | overrides)["train.steps"]
        notes.append(
            f"the batch is {batch} in place of {reference}{cause}. The rate is scaled with it, "
            "and the schedule follows the images seen"
            + (f": {steps} steps." if steps not in (None, NO_LIMIT) else ".")
        )
    if (job.settings | overrides)["model.norm"] == "ghost" and "model.ghost_size" not in overrides:
        size = largest_group(math.gcd(*batches)) if per_rank else _group_of(batch)
        settings |= {"model.ghost_size": size} if size else {"model.norm": "sync"}
        notes.append(
            f"batch norm spans groups of {size} images, on any number of ranks (model.ghost_size)."
            if size
            else "batch norm spans the whole batch, which is slow on several GPUs. With a "
            "checkpoint, model.norm=frozen is faster."
        )
    return settings, notes


def largest_group(local_batch: int) -> int | None:
    return next((size for size in (*_GHOST_SIZES, 2) if local_batch % size == 0), None)


def _group_of(batch: int) -> int | None:
    """A ghost size that leaves 8 groups if it can. The ranks must have no say in it."""
    sizes = [size for size in _GHOST_SIZES if batch % size == 0]
    return next((size for groups in (8, 4) for size in sizes if batch // size >= groups), None)


def _lengths(settings: Settings, factor: float) -> Settings:
    """The lengths that count real steps, scaled by `factor`."""
    keys = "train.steps", "optimizer.warmup_steps", "model.quantisation.delay"
    lengths = {key: settings[key] for key in keys if key in settings}
    return {k: v if v == NO_LIMIT else math.ceil(v * factor) for k, v in lengths.items()}
