"""The flags of TF-slim's train_image_classifier.py, as our settings and a report."""

import glob
import math
import re
from pathlib import Path
from types import SimpleNamespace

from hvd_detect.config.loading import Settings
from hvd_detect.errors import InputError, suggestion
from hvd_detect.od_api.flags import SLIM, SLIM_DEFAULTS, Flags, names_in, replicas_asked
from hvd_detect.od_api.report import APPROXIMATED, HONOURED, WITHOUT_EFFECT, Line, Report
from hvd_detect.od_api.translated_job import NO_LIMIT, Job, largest_group, settle_weights

# Our backbone, its multiplier, the image's side, the dropout and the norms' decay.
_MODELS = {
    "inception_v2": ("inception_v2", 1, 224, 0.2, 0.9997),
    "inception_v3": ("inception_v3", 1, 299, 0.2, 0.9997),
    "inception_resnet_v2": ("inception_resnet_v2", 1, 299, 0.2, 0.9997),
    "mobilenet_v1": ("mobilenet_v1", 1, 224, 0.001, 0.9997),
    **{f"mobilenet_v1_0{n}": ("mobilenet_v1", n / 100, 224, 0.001, 0.9997) for n in (25, 50, 75)},
    "mobilenet_v2": ("mobilenet_v2", 1, 224, 0.2, 0.997),
    "mobilenet_v2_140": ("mobilenet_v2", 1.4, 224, 0.2, 0.997),
    "mobilenet_v2_035": ("mobilenet_v2", 0.35, 224, 0.2, 0.997),
    "mobilenet_v3_large": ("mobilenet_v3", 1, 224, 0.2, 0.997),
    "mobilenet_v3_small": ("mobilenet_v3_small", 1, 224, 0.2, 0.997),
    "nasnet_mobile": ("nasnet_mobile", 1, 224, 0.5, 0.9997),
    "nasnet_large": ("nasnet_large", 1, 331, 0.5, 0.9997),
    **{f"resnet_v1_{n}": (f"resnet{n}", 1, 224, 0.0, 0.997) for n in (50, 101, 152)},
    "vgg_16": ("vgg16", 1, 224, 0.5, 0.9),
}
_OPTIMIZERS = {
    "rmsprop": {"momentum": "rmsprop_momentum", "rmsprop_decay": "rmsprop_decay"},
    "adam": {"momentum": "adam_beta1", "beta2": "adam_beta2", "adam_epsilon": "opt_epsilon"},
    "momentum": {"momentum": "momentum"},
    "sgd": {},
}
_OPTIMIZERS["rmsprop"]["rmsprop_epsilon"] = "opt_epsilon"
_DECAYS = {"exponential": "exponential", "fixed": "none", "polynomial": "linear"}
_VERDICTS = {
    "model_name": (APPROXIMATED, "one last layer on the pooled map, with no auxiliary head"),
    "preprocessing_name": (APPROXIMATED, "crops, flips and colour jitter; scored whole"),
    "trainable_scopes": (APPROXIMATED, "the norms of other layers keep their statistics too"),
    "labels_offset": (WITHOUT_EFFECT, "the classes are those of the data"),
    "ignore_missing_vars": (WITHOUT_EFFECT, "a backbone must be whole"),
    "save_summaries_secs": (WITHOUT_EFFECT, "each line of the log is also a summary"),
    **dict.fromkeys(
        ("num_readers", "num_preprocessing_threads"), (WITHOUT_EFFECT, "our reader sizes itself")
    ),
    **dict.fromkeys(
        ("sync_replicas", "replicas_to_aggregate"),
        (
            APPROXIMATED,
            "ranks always step together, but the epochs shorten as in slim",
        ),
    ),
    "learning_rate": (HONOURED, "scaled from the clones that the command names to the ranks"),
}


def translate_slim(flags: Flags, overrides: Settings) -> Job:
    slim = SimpleNamespace(**SLIM_DEFAULTS | flags)
    _require_among("model_name", slim.model_name, list(_MODELS))
    _require_among("optimizer", slim.optimizer, list(_OPTIMIZERS))
    _require_among("learning_rate_decay_type", slim.learning_rate_decay_type, list(_DECAYS))
    if slim.use_grayscale:
        raise InputError("--use_grayscale: every backbone here takes colour. Leave it out.")
    if min(slim.batch_size, slim.learning_rate, slim.num_epochs_per_decay) <= 0:
        raise InputError(
            "--batch_size, --learning_rate and --num_epochs_per_decay must be above 0."
        )
    backbone, multiplier, side, dropout, decay = _MODELS[slim.model_name]
    per_rank = overrides.get("train.batch_per_rank") or slim.batch_size
    group = largest_group(math.gcd(*per_rank) if isinstance(per_rank, tuple) else per_rank)
    settings: Settings = {
        "model.type": "classifier",
        "model.backbone": backbone,
        "model.depth_multiplier": multiplier,
        "model.norm": "ghost" if group else "sync",
        "model.ghost_size": group or 2,
        "model.norm_momentum": decay,
        "model.frozen_stages": 0,
        "model.classifier.dropout": dropout,
        "model.classifier.label_smoothing": slim.label_smoothing,
        "data.size": slim.train_image_size or side,
        "data.stretch": True,
        "data.augment.ssd_crop": True,
        "data.augment.colour": 0.125,
        "train.batch_per_rank": slim.batch_size,
        "train.steps": slim.max_number_of_steps or NO_LIMIT,
        "train.log_every": slim.log_every_n_steps,
        "train.checkpoint_every": 0,
        "train.checkpoint_seconds": slim.save_interval_secs,
        **_optimizer(slim, math.prod(replicas_asked(flags))),
        **({} if "data.path" in overrides else _records(slim)),
    }
    if backbone.startswith("resnet"):
        settings["model.resnet.layout"] = "caffe"
    if slim.quantize_delay >= 0:
        settings |= {"model.quantisation.enabled": True}
        settings |= {"model.quantisation.delay": max(slim.quantize_delay, 1)}
    if slim.checkpoint_path:
        settings["model.init_from"] = slim.checkpoint_path
    settings, warnings = settle_weights(settings, overrides)
    if not (slim.max_number_of_steps or overrides.keys() & {"train.steps", "train.epochs"}):
        warnings.append("--max_number_of_steps is not set, so it trains until you stop it.")
    lines = [Line(f"--{x}", str(flags[x]), *_verdict(x, slim)) for x in flags if x in SLIM]
    return Job(settings, Report("TF-slim's flags", lines, warnings, []), {})


def fit_slim(job: Job, flags: Flags, overrides: Settings) -> Settings:
    """The settings that need the data's size or the model's layers."""
    from hvd_detect.config.loading import make_config
    from hvd_detect.data.formats.layouts import sources_of
    from hvd_detect.od_api.slim_scopes import prefixes_of

    slim, config = SimpleNamespace(**SLIM_DEFAULTS | flags), make_config(job.checked() | overrides)
    settings: Settings = {}
    if slim.learning_rate_decay_type != "fixed" or slim.warmup_epochs:
        # As in slim, an epoch's length leaves the clones out.
        epoch = len(sources_of(config.data)["train"].read().examples) / slim.batch_size
        epoch /= max(slim.replicas_to_aggregate, 1) if slim.sync_replicas else 1
        period = "decay_end" if slim.learning_rate_decay_type == "polynomial" else "decay_steps"
        settings[f"optimizer.{period}"] = max(int(epoch * slim.num_epochs_per_decay), 1)
        settings["optimizer.warmup_steps"] = round(epoch * slim.warmup_epochs)
    keys = {"trainable_scopes": "model.trainable", "checkpoint_exclude_scopes": "model.init_except"}
    for flag, key in keys.items():
        if scopes := names_in(getattr(slim, flag)):
            settings[key] = prefixes_of(scopes, config.model, f"--{flag}") or None
    if slim.trainable_scopes and not settings["model.trainable"]:
        raise InputError("--trainable_scopes names only the auxiliary head, which we do not have.")
    return settings


def _optimizer(slim: SimpleNamespace, replicas: int) -> Settings:
    is_sgd, decay = slim.optimizer in ("momentum", "sgd"), _DECAYS[slim.learning_rate_decay_type]
    settings = {
        "type": "sgd" if is_sgd else slim.optimizer,
        "momentum": 0.0,
        **{key: getattr(slim, flag) for key, flag in _OPTIMIZERS[slim.optimizer].items()},
        "learning_rate": slim.learning_rate,
        # The rate was tuned for the clones that the command names.
        "reference_batch": slim.batch_size * replicas,
        "scaling": "sqrt" if slim.optimizer == "adam" else "linear",
        "warmup_steps": 0,
        "decay": decay,
        "decay_factor": slim.learning_rate_decay_factor,
        "decay_to": min(slim.end_learning_rate / slim.learning_rate, 1) * (decay == "linear"),
        "weight_decay": slim.weight_decay,
        "ema_decay": slim.moving_average_decay,
        "clip_norm": 0.0,
    }
    return {f"optimizer.{key}": value for key, value in settings.items()}


def _records(slim: SimpleNamespace) -> Settings:
    folder = Path(slim.dataset_dir).expanduser()
    if not slim.dataset_dir or not folder.is_dir():
        raise InputError(
            f"--dataset_dir must be the folder of the records, not '{slim.dataset_dir}'."
        )

    def pattern(split: str) -> str | None:
        stem = f"{slim.dataset_name}_{split}"
        patterns = f"{stem}_*.tfrecord", f"{stem}.tfrecord", f"{split}-*", f"*_{split}_*.tfrecord"
        return next(
            (f"{glob.escape(str(folder))}/{x}" for x in patterns if any(folder.glob(x))), None
        )

    if not (train := pattern(slim.dataset_split_name)):
        raise InputError(
            f"{folder} has no {slim.dataset_name}_{slim.dataset_split_name}_*.tfrecord. Check "
            "--dataset_dir and --dataset_split_name."
        )
    val = pattern("validation") or pattern("test")
    return {"data.path": train, "data.val": val if val != train else None, "data.holdout": 0.0}


def _verdict(flag: str, slim: SimpleNamespace) -> tuple[str, str]:
    is_of_optimizer = re.match("adam_|adadelta_|adagrad_|ftrl_|rmsprop_|opt_|momentum", flag)
    if is_of_optimizer and flag not in _OPTIMIZERS[slim.optimizer].values():
        return WITHOUT_EFFECT, f"the optimizer is {slim.optimizer}"
    return _VERDICTS.get(flag, (HONOURED, ""))


def _require_among(flag: str, value: str, known: list[str]) -> None:
    if value not in known:
        raise InputError(
            f"--{flag}={value} is not one that hvd_detect has.{suggestion(value, known)}\n"
            f"It has: {', '.join(known)}"
        )
