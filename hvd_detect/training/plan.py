"""Settles everything about a run, once, on rank 0. Nothing is written until it all holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hvd_detect import console
from hvd_detect.config.keys import differences, flatten, updated
from hvd_detect.config.loading import Settings, make_config, read_settings
from hvd_detect.config.schema import Config, ModelConfig
from hvd_detect.data.dataset import Dataset, load_dataset
from hvd_detect.data.layouts import SHAPES
from hvd_detect.distributed.placement import Placement, automatic_settings
from hvd_detect.errors import InputError
from hvd_detect.training import checkpoints
from hvd_detect.training.checkpoints import State
from hvd_detect.training.request import Request
from hvd_detect.training.run_folder import stored_config
from hvd_detect.training.schedule import PerRank, Progress, divide_batch, last_step

_PATH_KEYS = ("data.path", "data.val", "model.weights", "model.init_from")


@dataclass(frozen=True)
class Plan:
    config: Config  # with nothing left `auto`, and with `global_batch` set
    output: Path
    dataset: Dataset
    shares: tuple[int, ...]
    batch_per_rank: PerRank
    start: Progress
    last_step: int

    @property
    def global_batch(self) -> int:
        return sum(self.shares)

    def state_at(self, progress: Progress) -> State:
        train = self.dataset.train
        return State(progress, self.config, train.classes, train.label_of_id, self.batch_per_rank)


def make_plan(request: Request, placements: Sequence[Placement]) -> Plan:
    output, old = request.output, None
    if steps := checkpoints.saved_steps(output):
        old = checkpoints.read_state(checkpoints.checkpoint_path(output, steps[-1]))
    asked = make_config(_all_settings(request, old))
    if asked.data.path is None:
        raise InputError("no data. Add --data FOLDER, or --data shapes for a generated set.")
    config = _resolve(asked, placements, old)

    per_rank, kept_batch = asked.train.batch_per_rank, None
    if old:
        _refuse_other_model(old.config, config, output)
        for key, suited in automatic_settings(placements).items():
            if key not in request.settings and flatten(config)[key] != suited:
                console.warn(
                    f"the run keeps {key}={flatten(config)[key]}, though {suited} suits these "
                    f"devices. To change it, add {key}=auto."
                )
        if per_rank is not None and per_rank == old.batch_per_rank:
            kept_batch = old.config.train.global_batch
        elif asked.train.global_batch == old.config.train.global_batch:
            per_rank = old.batch_per_rank
    shares = divide_batch(asked.train, len(placements), kept_batch)
    config = updated(config, {"train.global_batch": sum(shares), "train.batch_per_rank": None})
    if idle := shares.count(0):
        console.warn(
            f"a global batch of {sum(shares)} leaves {idle} of {len(shares)} ranks idle. "
            "Raise train.global_batch, or start fewer ranks."
        )

    dataset = load_dataset(config.data, config.model.has_masks)
    if old:
        _refuse_other_classes(old.classes, dataset.train.classes, output)
        for change in differences(old.config, config).values():
            console.say(f"changed since the checkpoint: {change}")
    start = old.progress if old else Progress()
    end = last_step(config.train, len(dataset.train.examples), sum(shares), start)
    return Plan(config, output, dataset, shares, per_rank, start, end)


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
        if path.exists() and values[key] not in (SHAPES, "none", "auto")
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
