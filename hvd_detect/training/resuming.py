"""What a resumed run keeps from its checkpoint, and what it may not change."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hvd_detect import console
from hvd_detect.config.extensions import is_extension
from hvd_detect.config.keys import differences, flatten, updated
from hvd_detect.config.loading import Settings
from hvd_detect.config.schema import Config, TrainConfig
from hvd_detect.data.dataset import Dataset
from hvd_detect.distributed.placement import Placement, automatic_settings
from hvd_detect.errors import InputError
from hvd_detect.models.registry import spec_of
from hvd_detect.stored.checkpoints import PerRank, State, holds_checkpoint
from hvd_detect.stored.run_folder import read_records, stops_early
from hvd_detect.stored.trained import Trained
from hvd_detect.training.local_batches import KeptBatch
from hvd_detect.training.request import Request

# Values that shipped configs had in a release, and have now. A run of that release keeps its own.
_RETUNED = {
    "model.box_head.object_share": (0.25, 0.375),
    "model.box_head.balance_classes": (False, True),
    "model.mask_head.weight": (1, 2),
    "optimizer.type": ("adamw", "muon"),
    "optimizer.learning_rate": (1e-3, 4e-3),
    "optimizer.decay": ("cosine", "linear"),
    "optimizer.momentum": (0.9, 0.8),
}
# What a release only approximated in a pipeline config. A run of that release stays as it is.
_NOW_EXACT = (
    *("model.zoo_backbone", "model.init_averaged", "model.ssd.separable_extras"),
    *("model.mask_head.zoo_", "model.mask_head.pool_size", "data.augment.window."),
    *("model.pyramid.chained", "model.pyramid.smooth_top"),
    *(f"data.augment.{key}" for key in ("crop", "scale", "colour", "hue", "brightness", "pad")),
    *(f"data.augment.{key}" for key in ("contrast", "saturation", "quarter_turn", "square_")),
)
# What decides a run's result, besides its model, its data and its length.
_LEARNING = ("optimizer.", "data.", "train.seed", "train.global_batch")
_PLACES = ("data.path", "data.more", "data.label_map", "data.max_unreadable")


def continued(
    from_file: Settings, request: Request, state: State, placements: Sequence[Placement]
) -> Settings:
    """A config file's settings, so that the command that began a run goes on with the same run."""
    had, settings = flatten(old := state.config), dict(from_file)
    if state.first_translation and request.is_translated:
        settings |= as_first_translated(from_file, state)
    for key, (before, now) in _RETUNED.items():
        # A user may change the rate or its decay in their own file, and mean it.
        is_ours = key.startswith("model.") or key in request.shipped - request.overrides.keys()
        if is_ours and (had[key], from_file.get(key)) == (before, now):
            settings[key] = before
            console.say(f"kept from the checkpoint: {key}={str(before).lower()}")
    if not placements[0].gpu and old.train.precision == "float32":
        settings.setdefault("train.precision", "float32")
    return settings


def as_first_translated(from_file: Settings, state: State, within: str = "") -> Settings:
    """The settings in which that run's translation differed from today's."""
    today, had = flatten(updated(Config(), from_file)), flatten(state.config)
    keys = (key for key in had if key.startswith(_NOW_EXACT) and key.startswith(within))
    kept = {key: had[key] for key in keys if had[key] != today[key]}
    for key, value in kept.items():
        console.say(f"kept from the checkpoint: {key}={str(value).lower()}")
    return kept


def first_translated_source(request: Request) -> State | None:
    """The run in `model.init_from`, if a pipeline config must be read as it was for that run."""
    source = request.settings.get("model.init_from")
    if not (request.is_translated and source and holds_checkpoint(Path(source).expanduser())):
        return None
    state = Trained.of(Path(source).expanduser()).state
    return state if state.first_translation else None


def kept_batch(asked: TrainConfig, old: State | None) -> tuple[KeptBatch | None, PerRank]:
    """The batch of a resumed run that sets it by rank, and the `batch_per_rank` to remember."""
    per_rank = asked.batch_per_rank
    if not old or not (total := old.config.train.global_batch):
        return None, per_rank
    per_rank = old.batch_per_rank if asked.global_batch == total else per_rank
    if per_rank is None or per_rank != old.batch_per_rank:
        return None, per_rank
    # On fewer ranks, the local batches outgrow what the user chose to fit a GPU.
    return KeptBatch(total, per_rank if isinstance(per_rank, int) else max(per_rank)), per_rank


def warn_of_other_devices(config: Config, asked: Settings, placements: Sequence[Placement]) -> None:
    for key, suited in automatic_settings(placements, config.model).items():
        if key not in asked and flatten(config)[key] != suited:
            console.warn(
                f"the run keeps {key}={flatten(config)[key]}, though {suited} suits these "
                f"devices. To change it, add {key}=auto."
            )


def refuse_other_model(old: Config, new: Config, output: Path) -> None:
    # The user's module may have been renamed. Loading the checkpoint shows if it is another model.
    before, after = flatten(old), flatten(new)
    names = "model.type", "model.backbone"
    renamed = [x for x in names if is_extension(before[x]) and is_extension(after[x])]
    old = updated(old, {key: after[key] for key in renamed})
    if old.model.type == new.model.type and old.model.options.keys() <= new.model.options.keys():
        # The user's dataclass may have gained a field since, which the run has at its default.
        old = replace(old, model=spec_of(old.model).resolve(old.model, None))
    changes = [
        change
        for key, change in differences(old, new).items()
        if key == "optimizer.type" or (key.startswith("model.") and ".detections." not in key)
    ]
    if changes:
        raise InputError(
            f"{output} holds a run with other settings, and is left untouched:\n  "
            + "\n  ".join(changes)
            + f"\nTo resume it, give only --output {shlex.quote(str(output))}. "
            "For a new run, use another --output."
        )


def refuse_other_classes(old: Sequence[str], new: Sequence[str], output: Path) -> None:
    if tuple(old) != tuple(new):
        raise InputError(
            f"{output} holds a run with other classes, and is left untouched.\n"
            f"  it has:       {', '.join(old)}\n  the data has: {', '.join(new)}\n"
            f"To fine-tune it on this data, use another --output with "
            + shlex.quote(f"model.init_from={output}")
        )


def refuse_other_run(
    old: State, config: Config, dataset: Dataset, end: int, request: Request
) -> None:
    """A finished run must not pass for another, and no run goes on with other data by chance."""
    output, step, path = request.output, old.progress.step, old.config.data.path
    if old.train_checksum is None:
        is_same_data = old.order_checksum in (None, dataset.order_checksum)
    else:
        is_same_data = old.train_checksum == dataset.train_checksum
    is_elsewhere = path != config.data.path and Path(str(path)).exists()
    if request.is_default_output and is_elsewhere and not is_same_data:
        raise InputError(
            f"{output} holds a run on {path}, and is left untouched. Name a folder with --output."
        )
    patience = config.train.patience
    is_stopped = bool(patience) and stops_early(read_records(output), step, patience)
    if step < end and not is_stopped:
        return
    # With --output, a shorter length may be the command that began a run which was then lengthened.
    keys = (*_LEARNING, *(("train.epochs", "train.steps") if request.is_default_output else ()))
    given = request.overrides.keys() | (request.settings.keys() - request.shipped)
    changes = [
        change
        for key, change in differences(old.config, config).items()
        if key.startswith(keys) and key not in (*_PLACES, *request.fitted)
        # A shipped config may have been tuned since an earlier release began the run.
        if key in given or not old.first_rules
    ]
    changes += [] if is_same_data else ["the training images, or their objects"]
    if changes:
        going_on = "add train.patience=none" if step < end else "raise train.epochs or train.steps"
        raise InputError(
            f"{output} holds a finished run, which differs from this one and is left untouched:\n  "
            + "\n  ".join(changes)
            + f"\nFor a new run, use another --output. To go on with that one, {going_on}."
        )
