"""The command-line flags of the Object Detection API's and TF-slim's training scripts."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from hvd_detect.errors import InputError

Flags = dict[str, Any]


def _of_kind(kind: type, names: str) -> dict[str, type]:
    return dict.fromkeys(names.split(), kind)


LAUNCH = _of_kind(int, "num_clones worker_replicas num_workers ps_tasks num_ps_tasks task")
LAUNCH |= _of_kind(str, "master") | _of_kind(bool, "clone_on_cpu")
LOGGING = _of_kind(bool, "alsologtostderr logtostderr") | _of_kind(str, "verbosity log_dir")
PIPELINE = (
    _of_kind(str, "pipeline_config_path model_dir train_dir checkpoint_dir tpu_name")
    | _of_kind(str, "model_config_path train_config_path input_config_path")
    | _of_kind(int, "num_train_steps checkpoint_every_n eval_timeout max_eval_retries")
    | _of_kind(int, "num_eval_steps")
    | _of_kind(int, "sample_1_of_n_eval_examples sample_1_of_n_eval_on_train_examples")
    | _of_kind(bool, "run_once eval_training_data eval_on_train_data use_tpu record_summaries")
)
SLIM_DEFAULTS: Flags = {
    **dict.fromkeys(("dataset_dir", "preprocessing_name", "checkpoint_path"), ""),
    **dict.fromkeys(("checkpoint_exclude_scopes", "trainable_scopes"), ""),
    **{"train_dir": "/tmp/tfmodel/", "max_number_of_steps": 0, "batch_size": 32},
    **{"sync_replicas": False, "replicas_to_aggregate": 1, "log_every_n_steps": 10},
    **{"save_summaries_secs": 600, "save_interval_secs": 600, "ignore_missing_vars": False},
    **{"dataset_name": "imagenet", "dataset_split_name": "train", "labels_offset": 0},
    **{"model_name": "inception_v3", "train_image_size": 0, "use_grayscale": False},
    **{"num_readers": 4, "num_preprocessing_threads": 4, "quantize_delay": -1},
    **{"learning_rate": 0.01, "learning_rate_decay_type": "exponential", "warmup_epochs": 0.0},
    **{"learning_rate_decay_factor": 0.94, "num_epochs_per_decay": 2.0},
    **{"end_learning_rate": 1e-4, "optimizer": "rmsprop", "weight_decay": 4e-5},
    **{"label_smoothing": 0.0, "moving_average_decay": 0.0, "opt_epsilon": 1.0, "momentum": 0.9},
    **{"rmsprop_momentum": 0.9, "rmsprop_decay": 0.9, "adam_beta1": 0.9, "adam_beta2": 0.999},
    **{"adadelta_rho": 0.95, "adagrad_initial_accumulator_value": 0.1, "ftrl_l1": 0.0},
    **{"ftrl_l2": 0.0, "ftrl_learning_rate_power": -0.5, "ftrl_initial_accumulator_value": 0.1},
}
SLIM = {name: type(default) for name, default in SLIM_DEFAULTS.items()}
TRAINING = LAUNCH | LOGGING | PIPELINE | SLIM

_TRUTH = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_KINDS = {int: "a whole number", float: "a number", bool: "true or false"}


def is_pipeline(path: str) -> bool:
    return path.lower().endswith((".config", ".config.txt", ".pbtxt"))


def split_flags(words: Sequence[str], known: Mapping[str, type]) -> tuple[Flags, list[str]]:
    """The `known` flags, read as absl reads them, and the other words."""
    flags, others, remaining = Flags(), [], list(words)
    while remaining:
        word = remaining.pop(0)
        name, equals, text = word.lstrip("-").partition("=")
        if (
            word.startswith("-")
            and known.get(name.removeprefix("no")) is bool
            and name not in known
        ):
            name, equals, text = name.removeprefix("no"), "=", "false"
        if not word.startswith("-") or name not in known:
            others.append(word)
            continue
        if not equals and known[name] is bool:
            text = remaining.pop(0) if remaining and remaining[0].lower() in _TRUTH else "true"
        elif not equals:
            if not remaining or remaining[0].startswith("--"):
                raise InputError(f"--{name} has no value. Is a shell variable unset?")
            text = remaining.pop(0)
        try:
            flags[name] = _TRUTH[text.lower()] if known[name] is bool else known[name](text)
        except (KeyError, ValueError):
            raise InputError(f'--{name} must be {_KINDS[known[name]]}, not "{text}".') from None
    return flags, others


def replicas_asked(flags: Flags) -> tuple[int, int]:
    """Hosts, and GPUs on each."""
    hosts = max(flags.get("worker_replicas", 1), flags.get("num_workers", 1), 1)
    return hosts, max(flags.get("num_clones", 1), 1)


def check_launch(flags: Flags, words: Sequence[str], ranks: int) -> None:
    """Refuses flags that ask for other ranks than there are, with the command line to use."""
    hosts, clones = replicas_asked(flags)
    # --num_workers counts hosts, each with all its GPUs.
    fits = ranks % hosts == 0 if "num_workers" in flags else hosts * clones in (1, ranks)
    has_own_role = flags.get("task") or flags.get("master")
    if flags.get("use_tpu"):
        raise InputError("--use_tpu: hvd_detect trains on GPUs and CPUs. Leave it out.")
    if fits and not has_own_role and (ranks > 1 or not _servers(flags)):
        return
    given = [f"--{name}={flags[name]}" for name in LAUNCH if name in flags]
    where = ["-H", ",".join(f"host{n + 1}:{clones}" for n in range(hosts))] if hosts > 1 else []
    dropped = {name: LAUNCH[name] for name in ("task", "master", "ps_tasks", "num_ps_tasks")}
    command = ["horovodrun", "-np", str(hosts * clones), *where, "python", "-m", "hvd_detect.train"]
    raise InputError(
        f"{' '.join(given)} describes a launch, but here the launcher starts one rank for each "
        f"GPU, with no parameter server, and it has started {ranks}. Run this once"
        + (", with your hosts' names" if hosts > 1 else "")
        + f":\n{shlex.join([*command, *split_flags(words, dropped)[1]])}"
    )


def names_in(text: str) -> list[str]:
    return re.findall(r"[^,\s]+", text)


def _servers(flags: Flags) -> int:
    return flags.get("ps_tasks", 0) + flags.get("num_ps_tasks", 0)
