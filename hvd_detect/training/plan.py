"""Settles everything about a run, once, on rank 0. Nothing is written until it all holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from hvd_detect import console
from hvd_detect.config.keys import differences, flatten, updated
from hvd_detect.config.loading import Settings, make_config, read_settings
from hvd_detect.config.schema import Config, ModelConfig, TrainConfig
from hvd_detect.data.dataset import Dataset, load_dataset
from hvd_detect.data.layouts import SHAPES
from hvd_detect.data.record_sets import is_pattern
from hvd_detect.distributed.placement import Placement, automatic_settings
from hvd_detect.errors import InputError
from hvd_detect.training import checkpoints
from hvd_detect.training.checkpoints import State
from hvd_detect.training.request import Request
from hvd_detect.training.run_folder import stored_config
from hvd_detect.training.schedule import PerRank, Progress, divide_batch, last_step

_PATH_KEYS = ("data.path", "data.val", "data.label_map", "model.weights", "model.init_from")


class KeptBatch(NamedTuple):
    """What an elastic job carries from one set of ranks to the next."""

    global_batch: int
    largest_pass: int


@dataclass(frozen=True)
class Plan:
    config: Config  # with nothing left `auto`, and with `global_batch` set
    output: Path
    dataset: Dataset
    shares: tuple[int, ...]
    micro_batch: int | None
    batch_per_rank: PerRank
    start: Progress
    last_step: int
    damaged: tuple[int, ...] = ()  # the steps of checkpoints that were passed over

    @property
    def largest_pass(self) -> int:
        """The most images that the user has shown to fit a device."""
        return self.micro_batch or max(self.shares)

    @property
    def global_batch(self) -> int:
        return sum(self.shares)

    def state_at(self, progress: Progress) -> State:
        train = self.dataset.train
        return State(
            progress,
            self.config,
            train.classes,
            train.label_of_id,
            self.batch_per_rank,
            self.dataset.order_checksum,
        )


def make_plan(
    request: Request, placements: Sequence[Placement], kept: KeptBatch | None = None
) -> Plan:
    output = request.output
    old, damaged = checkpoints.last_good_state(output)
    for damage in damaged.values():
        assert old
        console.warn(f"{damage} Going back to step {old.progress.step}.")
    asked = make_config(_all_settings(request, old))
    if asked.data.path is None:
        raise InputError("no data. Add --data FOLDER, or --data shapes for a generated set.")
    config = _resolve(asked, placements, old)
    if old:
        _refuse_other_model(old.config, config, output)
        _warn_of_other_devices(config, request, placements)
    shares, micro_batch, per_rank = _divide(asked.train, len(placements), old, kept)
    config = updated(config, {"train.global_batch": sum(shares), "train.batch_per_rank": None})

    dataset = load_dataset(config.data, config.model.has_masks, resuming=bool(old or kept))
    if old:
        if old.order_checksum not in (None, dataset.order_checksum):
            console.say(
                "changed since the checkpoint: the list of training images, and so their order"
            )
        _refuse_other_classes(old.classes, dataset.train.classes, output)
        for change in differences(old.config, config).values():
            console.say(f"changed since the checkpoint: {change}")
    start = old.progress if old else Progress()
    end = last_step(config.train, len(dataset.train.examples), sum(shares), start)
    return Plan(config, output, dataset, shares, micro_batch, per_rank, start, end, tuple(damaged))


def _divide(
    asked: TrainConfig, ranks: int, old: State | None, kept: KeptBatch | None
) -> tuple[tuple[int, ...], int | None, PerRank]:
    """The shares, the most images in a pass, and the `batch_per_rank` to remember."""
    per_rank = asked.batch_per_rank
    if old and old.config.train.global_batch:
        total = old.config.train.global_batch
        if asked.global_batch == total:
            per_rank = old.batch_per_rank
        elif per_rank is not None and per_rank == old.batch_per_rank:
            # On fewer ranks, the shares outgrow what the user chose to fit a GPU.
            kept = kept or KeptBatch(
                total, per_rank if isinstance(per_rank, int) else max(per_rank)
            )
    shares = divide_batch(asked, ranks, kept.global_batch if kept else None)
    if idle := shares.count(0):
        console.warn(
            f"a global batch of {sum(shares)} leaves {idle} of {len(shares)} ranks idle. "
            "Raise train.global_batch, or start fewer ranks."
        )
    return shares, asked.micro_batch or (kept.largest_pass if kept else None), per_rank


def _warn_of_other_devices(
    config: Config, request: Request, placements: Sequence[Placement]
) -> None:
    for key, suited in automatic_settings(placements).items():
        if key not in request.settings and flatten(config)[key] != suited:
            console.warn(
                f"the run keeps {key}={flatten(config)[key]}, though {suited} suits these "
                f"devices. To change it, add {key}=auto."
            )


def _all_settings(request: Request, old: State | None) -> Settings:
    """Without --config, the base is the run's own config, or for `shapes` the demo's."""
    stored = stored_config(request.output)
    data = request.overrides.get("data.path")
    if request.from_file is not None:
        return request.settings
    if stored and (old or data is None):
        base = read_settings(str(stored))
    elif old:
        base = flatten(old.config)
    else:
        base = read_settings("demo") if data in (None, SHAPES) else {}
    # The ring was asked for, or not, before any rank could read the run's folder.
    base.pop("train.allreduce", None)
    return base | request.overrides


def _resolve(config: Config, placements: Sequence[Placement], old: State | None) -> Config:
    """Replace each `auto`, and make paths hold from any working folder."""
    values = flatten(config)
    paths = {key: Path(values[key]).expanduser() for key in _PATH_KEYS if values[key]}
    resolved: Settings = {
        key: str(path.resolve())
        for key, path in paths.items()
        if (path.exists() or (key.startswith("data.") and is_pattern(values[key])))
        and values[key] not in (SHAPES, "none", "auto")
        and "://" not in values[key]
    }
    resolved |= {k: v for k, v in automatic_settings(placements).items() if values[k] == "auto"}
    config = updated(config, resolved)
    return replace(config, model=resolve_model(config.model, old))


def resolve_model(model: ModelConfig, old: State | None = None) -> ModelConfig:
    pretrained = model.weights != "none"
    weights = f"timm/{model.backbone}.a1_in1k"
    norm, frozen_stages = ("frozen", 2) if pretrained else ("group", 0)
    automatic = {"weights": weights, "norm": norm, "frozen_stages": frozen_stages}
    if model.init_from:
        source = old or checkpoints.read_state(checkpoints.find_checkpoint(Path(model.init_from)))
        automatic = {name: getattr(source.config.model, name) for name in automatic}
    return updated(model, {k: v for k, v in automatic.items() if getattr(model, k) == "auto"})


def _refuse_other_model(old: Config, new: Config, output: Path) -> None:
    changes = [
        change
        for key, change in differences(old, new).items()
        if key == "optimizer.type" or (key.startswith("model.") and ".detections." not in key)
    ]
    if changes:
        raise InputError(
            f"{output} holds a run with other settings, and is left untouched:\n  "
            + "\n  ".join(changes)
            + f"\nTo resume it, give only --output {output}. For a new run, use another --output."
        )


def _refuse_other_classes(old: Sequence[str], new: Sequence[str], output: Path) -> None:
    if tuple(old) != tuple(new):
        raise InputError(
            f"{output} holds a run with other classes, and is left untouched.\n"
            f"  it has:       {', '.join(old)}\n  the data has: {', '.join(new)}\n"
            f"To fine-tune it on this data, use another --output with model.init_from={output}."
        )
