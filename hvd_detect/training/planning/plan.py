"""Settles everything about a run, once, on rank 0. Nothing is written until it all holds."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hvd_detect.config import extensions
from hvd_detect.config.keys import differences, flatten, updated
from hvd_detect.config.loading import ConfigFile, Settings, make_config, read_config
from hvd_detect.config.schema import Config
from hvd_detect.data.dataset import CheckedData, Dataset, load_dataset
from hvd_detect.data.example import Split
from hvd_detect.data.keypoints import settle_keypoints
from hvd_detect.data.loading.canvas import usual_canvas
from hvd_detect.data.tiles import as_tiles
from hvd_detect.distributed.launch import read_launch
from hvd_detect.distributed.placement import Placement, require_usable_gpus
from hvd_detect.errors import InputError
from hvd_detect.models.registry import ghost_group_size, spec_of
from hvd_detect.runs import checkpoints
from hvd_detect.runs.checkpoints import PerRank, Progress, State
from hvd_detect.runs.folder import stored_config
from hvd_detect.system import console
from hvd_detect.training.logging.progress import evaluation_interval
from hvd_detect.training.logging.trackers.logger import TRACKERS, require_usable
from hvd_detect.training.planning import batch_recipe, fine_tuning, recipe, resuming
from hvd_detect.training.planning.default_config import default_config
from hvd_detect.training.planning.local_batches import KeptBatch, divide_into_passes, divide_step
from hvd_detect.training.planning.request import Request, Translation
from hvd_detect.training.planning.resolving import fine_tuned_run, resolve, with_absolute_paths
from hvd_detect.training.schedule import last_step
from hvd_detect.weights.pretrained.opening import check_zoo_checkpoint
from hvd_detect.weights.pretrained.published import PretrainedSource
from hvd_detect.weights.pretrained.zoo import PipelineReader


@dataclass(frozen=True)
class Plan:
    config: Config  # with nothing left `auto`, and with `global_batch` set
    output: Path
    dataset: Dataset
    local_batches: tuple[int, ...]  # each rank's
    micro_batch: int | None
    batch_per_rank: PerRank
    start: Progress
    last_step: int
    damaged: tuple[int, ...] = ()  # the steps of checkpoints that were passed over
    config_file: dict[str, Any] | None = None  # as in `State`
    published: PretrainedSource | None = None  # what a new run starts from

    @property
    def largest_pass(self) -> int:
        """The most images that the user has shown to fit a device."""
        return self.micro_batch or max(self.local_batches)

    @property
    def largest_pass_taken(self) -> int:
        """The most images that any rank takes in one pass."""
        return max(self.passes(local_batch)[1] for local_batch in self.local_batches)

    @property
    def global_batch(self) -> int:
        return sum(self.local_batches)

    @property
    def last_position(self) -> int:
        """The images that the whole run takes from its stream."""
        return self.start.position + (self.last_step - self.start.step) * self.global_batch

    def passes(self, local_batch: int) -> tuple[int, int]:
        """How many passes a local batch of that size takes, and the images in each."""
        return divide_into_passes(
            local_batch, self.micro_batch, ghost_group_size(self.config.model)
        )

    def state_at(self, progress: Progress) -> State:
        train = self.dataset.train
        return State(
            progress=progress,
            config=self.config,
            classes=train.classes,
            label_of_id=train.label_of_id,
            batch_per_rank=self.batch_per_rank,
            order_checksum=self.dataset.order_checksum,
            targets=spec_of(self.config.model).targets,
            last_step=self.last_step,
            canvas=usual_canvas(train.examples.sizes, self.config.data),
            held_out=self.dataset.held_out,
            train_checksum=self.dataset.train_checksum,
            config_file=self.config_file,
        )


def make_plan(
    request: Request,
    placements: Sequence[Placement],
    kept: KeptBatch | None = None,
    dataset: Dataset | None = None,
) -> Plan:
    """The plan of a new or resumed run. A `dataset` stands in for the config's."""
    output = request.output
    old, damaged = checkpoints.last_good_state(output)
    for damage in damaged.values():
        assert old
        console.warn(f"{damage} Going back to step {old.progress.step}.")
    if old:
        settings, config_file = resuming.resumed_settings(request, old)
        asked, data, published = _validated(settings), None, None
    else:
        require_usable_gpus(placements)
        settings, config_file = _new_settings(request)
        asked, data, published = settle_recipe(
            settings, dataset, request.read_pipeline, len(placements), request.users_keys
        )
    spec, source = spec_of(asked.model), asked.model.init_from
    if source and not (old or published):
        check_zoo_checkpoint(source, request.read_pipeline)
    config = resolve(asked, placements, old, published)
    if old:
        resuming.refuse_other_model(old.config, config, output)
        resuming.warn_of_other_devices(config, request.settings, placements)
    from_checkpoint, per_rank = resuming.kept_batch(asked.train, old)
    elastic = bool(kept) or read_launch().elastic
    local_batches, micro_batch = divide_step(
        config, len(placements), kept or from_checkpoint, elastic
    )
    config = updated(
        config, {"train.global_batch": sum(local_batches), "train.batch_per_rank": None}
    )

    past, keypoints = old.past if old else None, config.model.keypoints.names
    dataset = dataset or (
        data.for_targets(spec.targets, keypoints)
        if data
        else load_dataset(config.data, spec.targets, bool(old or kept), past, keypoints)
    )
    if spec.targets == "keypoints":
        config = settle_keypoints(config, dataset.train)
    start = old.progress if old else Progress()
    end = last_step(config.train, len(dataset.train.examples), sum(local_batches), start)
    if not old:
        config = _fit_to_length(config, len(dataset.train.examples), end, request)
    if config.train.eval_every == "auto":
        scored = len(dataset.val.examples) if dataset.val else 0
        interval = evaluation_interval(end, sum(local_batches), scored)
        config = updated(config, {"train.eval_every": interval})
    if config.train.patience and not (dataset.val and config.train.eval_every):
        raise InputError(
            "train.patience needs scores. Give validation data, and leave train.eval_every above 0."
        )
    if old:
        resuming.refuse_other_classes(old.classes, dataset.train.classes, output)
        resuming.refuse_other_run(old, config, dataset, end, request)
        if old.order_checksum not in (None, dataset.order_checksum):
            console.say(
                "changed since the checkpoint: the list of training images, and so their order"
            )
        for change in differences(old.config, config).values():
            console.say(f"changed since the checkpoint: {change}")
    if config.model.quantisation.enabled and config.model.quantisation.delay >= end:
        console.warn(
            f"the run ends at step {end}, before quantisation starts, so it only measures ranges. "
            "Lower model.quantisation.delay, or train for longer."
        )
    return Plan(
        config=config,
        output=output,
        dataset=dataset,
        local_batches=local_batches,
        micro_batch=micro_batch,
        batch_per_rank=per_rank,
        start=start,
        last_step=end,
        damaged=tuple(damaged),
        config_file=config_file,
        published=published,
    )


def settle_recipe(
    settings: Settings,
    dataset: Dataset | None = None,
    read_pipeline: PipelineReader | None = None,
    ranks: int = 1,
    users_keys: Set[str] = frozenset(),
) -> tuple[Config, CheckedData | None, PretrainedSource | None]:
    """The valid config of a new run, with what its recipe chooses.

    Also the data, if that had to be read, and the published detector that the run starts from.
    """
    config = with_absolute_paths(updated(Config(), settings))
    data = None
    if config.data.path is None:
        raise InputError("no data. Add --data FOLDER, or --data shapes for a generated set.")
    _check_extensions(config)

    def read_train() -> Split:
        nonlocal data
        if dataset:
            return dataset.train
        if data is None:
            data = CheckedData(config.data)
            data.stop_at_errors()
        return as_tiles(data.train, config.data)

    settings, published, choices = fine_tuning.settle(settings, read_train, read_pipeline)
    if make_config(settings).train.recipe == "from_data":
        if spec_of(config.model).targets == "classes":
            raise InputError(
                "train.recipe=from_data is for detectors. For a classifier, set it to fixed."
            )
        choices = recipe.choose(settings, read_train(), fine_tuned_run(config.model))
        settings = recipe.settings_of(choices) | settings
    if choices:
        images = len(read_train().examples)
        for_batch = batch_recipe.choose(make_config(settings), images, ranks, users_keys)
        settings = settings | recipe.settings_of(for_batch)
        origin = f"for {published.name} and the data" if published else "from the data"
        console.say(recipe.describe(recipe.followed_by(choices, for_batch), origin))
    chosen = make_config(settings)
    if spec_of(chosen.model).targets == "keypoints" and not chosen.data.keypoints:
        settings = settings | {"data.keypoints": True}
        # What the recipe has read may be another file than the one with keypoints.
        data = None
    return _validated(settings), data, published


def _validated(settings: Settings) -> Config:
    config = with_absolute_paths(make_config(settings))
    _check_extensions(config)
    spec_of(config.model).validate(config)
    return config


def _fit_to_length(config: Config, images: int, steps: int, request: Request) -> Config:
    """Warns of a new run with too few steps, and keeps its warm-up from filling it."""
    file = request.file
    shipped = file._replace(own={}).settings if isinstance(file, ConfigFile) else {}
    if warning := batch_recipe.too_few_steps(config, images, steps, shipped.get("train.epochs")):
        console.warn(warning)
    asked = config.optimizer.warmup_steps
    fair = batch_recipe.fair_warm_up(config, steps)
    if fair == asked or "optimizer.warmup_steps" in request.users_keys:
        return config
    console.say(f"optimizer.warmup_steps={fair}: {asked} would be too much of {steps} steps")
    return updated(config, {"optimizer.warmup_steps": fair})


def _check_extensions(config: Config) -> None:
    """Imports each extension, so that a typo shows before the data is read."""
    for key, name in extensions.named_in(flatten(config)):
        extensions.load(name, key)
    for name in set(config.train.loggers or ()).intersection(TRACKERS):
        require_usable(name)


def _new_settings(request: Request) -> tuple[Settings, dict[str, Any]]:
    """The settings that a new run is given, and its config file as a checkpoint records it."""
    stored = stored_config(request.output)
    file = request.file or _default_file(request, stored)
    fitted = file.fitted if isinstance(file, Translation) else {}
    settings = file.settings | fitted | request.overrides
    return settings | request.allreduce, file.describe()


def _default_file(request: Request, stored: Path | None) -> ConfigFile:
    """The config file of a new run that is given none."""
    data = request.overrides.get("data.path")
    if stored and data is None:
        # The run's first job ended before its first checkpoint.
        return read_config(str(stored))
    return default_config(request.overrides)
