"""Translates the flags of TF-slim's train_image_classifier.py into our settings and a report."""

import glob
import re
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from hvd_detect.config.loading import Settings, make_config
from hvd_detect.errors import InputError, suggestion
from hvd_detect.models.backbones.specs import BACKBONES
from hvd_detect.od_api.flags import SLIM, SLIM_DEFAULTS, Flags, replicas_asked
from hvd_detect.od_api.report import APPROXIMATED, HONOURED, WITHOUT_EFFECT, Line, Report, Verdict
from hvd_detect.od_api.translated_job import (
    NO_LIMIT,
    TranslatedJob,
    ghost_size_per_rank,
    settle_weights,
)


class _Network(NamedTuple):
    """One of TF-slim's networks, in our terms and with TF-slim's defaults."""

    backbone: str
    image_side: int
    dropout: float
    norm_decay: float
    depth_multiplier: float = 1


_MOBILENET_V1 = _Network("mobilenet_v1", 224, dropout=0.001, norm_decay=0.9997)
_MOBILENET_V2 = _Network("mobilenet_v2", 224, dropout=0.2, norm_decay=0.997)
_NETWORKS = {
    "inception_v2": _Network("inception_v2", 224, dropout=0.2, norm_decay=0.9997),
    "inception_v3": _Network("inception_v3", 299, dropout=0.2, norm_decay=0.9997),
    "inception_resnet_v2": _Network("inception_resnet_v2", 299, dropout=0.2, norm_decay=0.9997),
    "mobilenet_v1": _MOBILENET_V1,
    "mobilenet_v1_025": _MOBILENET_V1._replace(depth_multiplier=0.25),
    "mobilenet_v1_050": _MOBILENET_V1._replace(depth_multiplier=0.5),
    "mobilenet_v1_075": _MOBILENET_V1._replace(depth_multiplier=0.75),
    "mobilenet_v2": _MOBILENET_V2,
    "mobilenet_v2_140": _MOBILENET_V2._replace(depth_multiplier=1.4),
    "mobilenet_v2_035": _MOBILENET_V2._replace(depth_multiplier=0.35),
    "mobilenet_v3_large": _Network("mobilenet_v3", 224, dropout=0.2, norm_decay=0.997),
    "mobilenet_v3_small": _Network("mobilenet_v3_small", 224, dropout=0.2, norm_decay=0.997),
    "nasnet_mobile": _Network("nasnet_mobile", 224, dropout=0.5, norm_decay=0.9997),
    "nasnet_large": _Network("nasnet_large", 331, dropout=0.5, norm_decay=0.9997),
    "resnet_v1_50": _Network("resnet50", 224, dropout=0.0, norm_decay=0.997),
    "resnet_v1_101": _Network("resnet101", 224, dropout=0.0, norm_decay=0.997),
    "resnet_v1_152": _Network("resnet152", 224, dropout=0.0, norm_decay=0.997),
    "vgg_16": _Network("vgg16", 224, dropout=0.5, norm_decay=0.9),
}
# For each of TF-slim's optimizers, the flag that gives each of our keys below `optimizer`.
_OPTIMIZER_FLAGS = {
    "rmsprop": {
        "momentum": "rmsprop_momentum",
        "rmsprop_decay": "rmsprop_decay",
        "rmsprop_epsilon": "opt_epsilon",
    },
    "adam": {"momentum": "adam_beta1", "beta2": "adam_beta2", "adam_epsilon": "opt_epsilon"},
    "momentum": {"momentum": "momentum"},
    "sgd": {},
}
# The flags that start so are read by only some optimizers.
_OPTIMIZER_PREFIXES = ("adam_", "adadelta_", "adagrad_", "ftrl_", "rmsprop_", "opt_", "momentum")
_DECAYS = {"exponential": "exponential", "fixed": "none", "polynomial": "linear"}
_SCOPE_FLAGS = {
    "trainable_scopes": "model.trainable",
    "checkpoint_exclude_scopes": "model.init_except",
}
_READER_SIZES_ITSELF = Verdict(WITHOUT_EFFECT, "our reader sizes itself")
_ALWAYS_IN_STEP = Verdict(
    APPROXIMATED, "ranks always step together, but the epochs shorten as in slim"
)
# A flag that is not listed here is honoured.
_VERDICTS = {
    "model_name": Verdict(APPROXIMATED, "one last layer on the pooled map, with no auxiliary head"),
    "preprocessing_name": Verdict(APPROXIMATED, "crops, flips and colour jitter; scored whole"),
    "trainable_scopes": Verdict(
        APPROXIMATED, "the norms of other layers keep their statistics too"
    ),
    "labels_offset": Verdict(WITHOUT_EFFECT, "the classes are those of the data"),
    "ignore_missing_vars": Verdict(WITHOUT_EFFECT, "a backbone must be whole"),
    "save_summaries_secs": Verdict(WITHOUT_EFFECT, "each line of the log is also a summary"),
    "num_readers": _READER_SIZES_ITSELF,
    "num_preprocessing_threads": _READER_SIZES_ITSELF,
    "sync_replicas": _ALWAYS_IN_STEP,
    "replicas_to_aggregate": _ALWAYS_IN_STEP,
    "learning_rate": Verdict(
        HONOURED, "scaled from the clones that the command names to the ranks"
    ),
}


def translate_slim(flags: Flags, overrides: Settings) -> TranslatedJob:
    """Translates all that needs neither the data nor the model. `fit_slim` adds the rest."""
    slim = _with_defaults(flags)
    _validate(slim)
    hosts, clones = replicas_asked(flags)
    network = _NETWORKS[slim.model_name]
    ghost_size = ghost_size_per_rank(overrides.get("train.batch_per_rank") or slim.batch_size)
    settings: Settings = {
        "model.type": "classifier",
        "model.backbone": network.backbone,
        "model.depth_multiplier": network.depth_multiplier,
        "model.norm": "ghost" if ghost_size else "sync",
        "model.ghost_size": ghost_size or 2,
        "model.norm_momentum": network.norm_decay,
        "model.frozen_stages": 0,
        "model.classifier.dropout": network.dropout,
        "model.classifier.label_smoothing": slim.label_smoothing,
        "data.size": slim.train_image_size or network.image_side,
        "data.stretch": True,
        "data.augment.ssd_crop": True,
        "data.augment.colour": 0.125,
        "train.batch_per_rank": slim.batch_size,
        "train.steps": slim.max_number_of_steps or NO_LIMIT,
        "train.log_every": slim.log_every_n_steps,
        "train.checkpoint_every": 0,
        "train.checkpoint_seconds": slim.save_interval_secs,
    }
    settings |= _optimizer(slim, replicas=hosts * clones)
    if "data.path" not in overrides:
        settings |= _records(slim)
    if BACKBONES[network.backbone].reads_resnet_settings:
        settings["model.resnet.layout"] = "caffe"
    if slim.quantize_delay >= 0:
        settings["model.quantisation.enabled"] = True
        settings["model.quantisation.delay"] = max(slim.quantize_delay, 1)
    if slim.checkpoint_path:
        settings["model.init_from"] = slim.checkpoint_path

    settings, warnings = settle_weights(settings, overrides)
    if not (slim.max_number_of_steps or "train.steps" in overrides or "train.epochs" in overrides):
        warnings.append("--max_number_of_steps is not set, so it trains until you stop it.")
    lines = [
        Line(f"--{name}", str(value), *_verdict(name, slim.optimizer))
        for name, value in flags.items()
        if name in SLIM
    ]
    report = Report("TF-slim's flags", lines, warnings, notes=[])
    return TranslatedJob(settings, report, path_fields={})


def fit_slim(job: TranslatedJob, flags: Flags, overrides: Settings) -> Settings:
    """Returns the settings that need the data's size or the model's layers."""
    from hvd_detect.data.formats.layouts import sources_of
    from hvd_detect.od_api.slim_scopes import prefixes_of  # imports TensorFlow

    slim = _with_defaults(flags)
    config = make_config(job.checked() | overrides)
    settings: Settings = {}
    if slim.learning_rate_decay_type != "fixed" or slim.warmup_epochs:
        examples = sources_of(config.data)["train"].read().examples
        settings |= _schedule_lengths(slim, len(examples))
    for flag, key in _SCOPE_FLAGS.items():
        scopes = re.findall(r"[^,\s]+", getattr(slim, flag))
        if scopes:
            settings[key] = prefixes_of(scopes, config.model, f"--{flag}") or None
    if slim.trainable_scopes and not settings.get("model.trainable"):
        raise InputError("--trainable_scopes names only the auxiliary head, which we do not have.")
    return settings


def _with_defaults(flags: Flags) -> SimpleNamespace:
    """Returns all of TF-slim's flags, as attributes."""
    return SimpleNamespace(**(SLIM_DEFAULTS | flags))


def _validate(slim: SimpleNamespace) -> None:
    _require_among("model_name", slim.model_name, list(_NETWORKS))
    _require_among("optimizer", slim.optimizer, list(_OPTIMIZER_FLAGS))
    _require_among("learning_rate_decay_type", slim.learning_rate_decay_type, list(_DECAYS))
    if slim.use_grayscale:
        raise InputError("--use_grayscale: every backbone here takes colour. Leave it out.")
    if min(slim.batch_size, slim.learning_rate, slim.num_epochs_per_decay) <= 0:
        raise InputError(
            "--batch_size, --learning_rate and --num_epochs_per_decay must be above 0."
        )


def _require_among(flag: str, value: str, known: list[str]) -> None:
    if value not in known:
        raise InputError(
            f"--{flag}={value} is not one that hvd_detect has.{suggestion(value, known)}\n"
            f"It has: {', '.join(known)}"
        )


def _optimizer(slim: SimpleNamespace, replicas: int) -> Settings:
    decay = _DECAYS[slim.learning_rate_decay_type]
    final_fraction = 0.0
    if decay == "linear":
        final_fraction = min(slim.end_learning_rate / slim.learning_rate, 1)
    settings = {
        "optimizer.type": "sgd" if slim.optimizer == "momentum" else slim.optimizer,
        "optimizer.momentum": 0.0,
        "optimizer.learning_rate": slim.learning_rate,
        # The rate was tuned for the clones that the command names.
        "optimizer.reference_batch": slim.batch_size * replicas,
        "optimizer.scaling": "sqrt" if slim.optimizer == "adam" else "linear",
        "optimizer.warmup_steps": 0,
        "optimizer.decay": decay,
        "optimizer.decay_factor": slim.learning_rate_decay_factor,
        "optimizer.decay_to": final_fraction,
        "optimizer.weight_decay": slim.weight_decay,
        "optimizer.ema_decay": slim.moving_average_decay,
        "optimizer.clip_norm": 0.0,
    }
    for key, flag in _OPTIMIZER_FLAGS[slim.optimizer].items():
        settings[f"optimizer.{key}"] = getattr(slim, flag)
    return settings


def _schedule_lengths(slim: SimpleNamespace, examples: int) -> Settings:
    # As in TF-slim, the number of clones does not shorten an epoch.
    steps_per_epoch = examples / slim.batch_size
    if slim.sync_replicas:
        steps_per_epoch /= max(slim.replicas_to_aggregate, 1)
    is_polynomial = slim.learning_rate_decay_type == "polynomial"
    decay_key = "optimizer.decay_end" if is_polynomial else "optimizer.decay_steps"
    return {
        decay_key: max(int(steps_per_epoch * slim.num_epochs_per_decay), 1),
        "optimizer.warmup_steps": round(steps_per_epoch * slim.warmup_epochs),
    }


def _records(slim: SimpleNamespace) -> Settings:
    folder = Path(slim.dataset_dir).expanduser()
    if not slim.dataset_dir or not folder.is_dir():
        raise InputError(
            f"--dataset_dir must be the folder of the records, not '{slim.dataset_dir}'."
        )
    dataset = slim.dataset_name
    train = _find_split(folder, dataset, slim.dataset_split_name)
    if not train:
        raise InputError(
            f"{folder} has no {dataset}_{slim.dataset_split_name}_*.tfrecord. Check "
            "--dataset_dir and --dataset_split_name."
        )
    val = _find_split(folder, dataset, "validation") or _find_split(folder, dataset, "test")
    return {"data.path": train, "data.val": val if val != train else None, "data.holdout": 0.0}


def _find_split(folder: Path, dataset: str, split: str) -> str | None:
    """Returns a glob pattern for a split's records, which TF-slim's converters name in 4 ways."""
    patterns = (
        f"{dataset}_{split}_*.tfrecord",
        f"{dataset}_{split}.tfrecord",
        f"{split}-*",
        f"*_{split}_*.tfrecord",
    )
    for pattern in patterns:
        if any(folder.glob(pattern)):
            return f"{glob.escape(str(folder))}/{pattern}"
    return None


def _verdict(flag: str, optimizer: str) -> Verdict:
    if flag.startswith(_OPTIMIZER_PREFIXES) and flag not in _OPTIMIZER_FLAGS[optimizer].values():
        return Verdict(WITHOUT_EFFECT, f"the optimizer is {optimizer}")
    return _VERDICTS.get(flag, Verdict(HONOURED))
