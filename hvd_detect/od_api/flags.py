"""Reads the command-line flags of the Object Detection API's and TF-slim's training scripts."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from absl import flags as absl

from hvd_detect.errors import InputError

# The flags that a command line gives, by name and in its order.
Flags = dict[str, Any]

# Each of these tables gives a flag's type by its name.
LAUNCH: dict[str, type] = {
    "num_clones": int,
    "worker_replicas": int,
    "num_workers": int,
    "ps_tasks": int,
    "num_ps_tasks": int,
    "task": int,
    "master": str,
    "clone_on_cpu": bool,
}
LOGGING: dict[str, type] = {
    "alsologtostderr": bool,
    "logtostderr": bool,
    "verbosity": str,
    "log_dir": str,
}
PIPELINE: dict[str, type] = {
    "pipeline_config_path": str,
    "model_config_path": str,
    "train_config_path": str,
    "input_config_path": str,
    "model_dir": str,
    "train_dir": str,
    "num_train_steps": int,
    "checkpoint_every_n": int,
    "record_summaries": bool,
    "use_tpu": bool,
    "tpu_name": str,
    # Evaluation
    "checkpoint_dir": str,
    "run_once": bool,
    "eval_timeout": int,
    "max_eval_retries": int,
    "num_eval_steps": int,
    "eval_training_data": bool,
    "eval_on_train_data": bool,
    "sample_1_of_n_eval_examples": int,
    "sample_1_of_n_eval_on_train_examples": int,
}
SLIM_DEFAULTS: Flags = {
    # The run
    "train_dir": "/tmp/tfmodel/",
    "max_number_of_steps": 0,
    "batch_size": 32,
    "sync_replicas": False,
    "replicas_to_aggregate": 1,
    "log_every_n_steps": 10,
    "save_summaries_secs": 600,
    "save_interval_secs": 600,
    # The data
    "dataset_dir": "",
    "dataset_name": "imagenet",
    "dataset_split_name": "train",
    "labels_offset": 0,
    "preprocessing_name": "",
    "train_image_size": 0,
    "use_grayscale": False,
    "num_readers": 4,
    "num_preprocessing_threads": 4,
    # The model
    "model_name": "inception_v3",
    "label_smoothing": 0.0,
    "quantize_delay": -1,
    # Fine-tuning
    "checkpoint_path": "",
    "checkpoint_exclude_scopes": "",
    "trainable_scopes": "",
    "ignore_missing_vars": False,
    # The schedule
    "learning_rate": 0.01,
    "learning_rate_decay_type": "exponential",
    "learning_rate_decay_factor": 0.94,
    "num_epochs_per_decay": 2.0,
    "end_learning_rate": 1e-4,
    "warmup_epochs": 0.0,
    # The optimizer
    "optimizer": "rmsprop",
    "weight_decay": 4e-5,
    "moving_average_decay": 0.0,
    "opt_epsilon": 1.0,
    "momentum": 0.9,
    "rmsprop_momentum": 0.9,
    "rmsprop_decay": 0.9,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adadelta_rho": 0.95,
    "adagrad_initial_accumulator_value": 0.1,
    "ftrl_l1": 0.0,
    "ftrl_l2": 0.0,
    "ftrl_learning_rate_power": -0.5,
    "ftrl_initial_accumulator_value": 0.1,
}
SLIM = {name: type(default) for name, default in SLIM_DEFAULTS.items()}
TRAINING = LAUNCH | LOGGING | PIPELINE | SLIM

# For each type, absl's parser, and the words in which an error asks for such a value.
_PARSERS: dict[type, tuple[absl.ArgumentParser, str]] = {
    str: (absl.ArgumentParser(), "text"),
    int: (absl.IntegerParser(), "a whole number"),
    float: (absl.FloatParser(), "a number"),
    bool: (absl.BooleanParser(), "true or false"),
}
_BOOLEAN_WORDS = ("true", "t", "1", "false", "f", "0")
# These flags give a process its role in a cluster with parameter servers.
_ROLE_FLAGS = ("task", "master", "ps_tasks", "num_ps_tasks")


def is_pipeline(path: str) -> bool:
    """Whether the path is named like a pipeline config."""
    return path.lower().endswith((".config", ".config.txt", ".pbtxt"))


class _RecordingFlag(absl.Flag):
    """An absl flag that records its value in `given`, and whose errors name the fix."""

    def __init__(self, name: str, kind: type, given: Flags) -> None:
        parser, self._expected = _PARSERS[kind]
        self._given = given
        super().__init__(
            parser, serializer=None, name=name, default=None, help_string="", boolean=kind is bool
        )

    def parse(self, argument: Any) -> None:
        if argument.startswith("--"):
            # absl has taken the next flag for this one's value.
            raise InputError(f"--{self.name} has no value. Is a shell variable unset?")
        try:
            super().parse(argument)
        except absl.IllegalFlagValueError:
            raise InputError(f'--{self.name} must be {self._expected}, not "{argument}".') from None
        self._given[self.name] = self.value


def split_flags(words: Sequence[str], known: Mapping[str, type]) -> tuple[Flags, list[str]]:
    """Has absl read the `known` flags. Returns those that are given, and the other words."""
    given: Flags = {}
    parser = absl.FlagValues()
    parser.set_gnu_getopt()  # flags may follow other words
    for name, kind in known.items():
        parser[name] = _RecordingFlag(name, kind, given)
    try:
        _, *others = parser(["hvd_detect", *_join_booleans(words, known)], known_only=True)
    except absl.CantOpenFlagFileError as error:
        cause = str(error).removeprefix("ERROR:: ")
        raise InputError(f"{cause}. Check the path after --flagfile.") from None
    except UnicodeDecodeError:
        raise InputError("the file after --flagfile is not UTF-8. Save it as UTF-8.") from None
    except absl.Error as error:  # the last flag lacks its value
        raise InputError(f"{error}. Is a shell variable unset?") from None
    except ValueError as error:  # as for --noflag=true
        raise InputError(f"{error}. Leave its value out.") from None
    return given, others


def _join_booleans(words: Sequence[str], known: Mapping[str, type]) -> list[str]:
    """Turns `--flag False` into `--flag=False`. absl would set the flag, and leave the word."""
    joined: list[str] = []
    for word in words:
        previous = joined[-1] if joined else ""
        follows_boolean = previous.startswith("-") and known.get(previous.lstrip("-")) is bool
        if follows_boolean and word.lower() in _BOOLEAN_WORDS:
            joined[-1] = f"{previous}={word}"
        else:
            joined.append(word)
    return joined


def replicas_asked(flags: Flags) -> tuple[int, int]:
    """Returns the number of hosts that the flags ask for, and the number of GPUs on each."""
    hosts = max(flags.get("worker_replicas", 1), flags.get("num_workers", 1), 1)
    clones = max(flags.get("num_clones", 1), 1)
    return hosts, clones


def check_launch(flags: Flags, words: Sequence[str], ranks: int) -> None:
    """Refuses flags that ask for other ranks than there are, with the command line to use."""
    if flags.get("use_tpu"):
        raise InputError("--use_tpu: hvd_detect trains on GPUs and CPUs. Leave it out.")
    if _agrees_with_launch(flags, ranks):
        return
    given = " ".join(f"--{name}={flags[name]}" for name in LAUNCH if name in flags)
    hosts, clones = replicas_asked(flags)
    advice = "Run this once"
    launcher = ["horovodrun", "-np", str(hosts * clones)]
    if hosts > 1:
        advice += ", with your hosts' names"
        launcher += ["-H", ",".join(f"host{number + 1}:{clones}" for number in range(hosts))]
    _, kept_words = split_flags(words, {name: LAUNCH[name] for name in _ROLE_FLAGS})
    command = shlex.join([*launcher, "python", "-m", "hvd_detect.train", *kept_words])
    raise InputError(
        f"{given} describes a launch, but here the launcher starts one rank for each GPU, with no "
        f"parameter server, and it has started {ranks}. {advice}:\n{command}"
    )


def _agrees_with_launch(flags: Flags, ranks: int) -> bool:
    if flags.get("task") or flags.get("master"):
        return False
    parameter_servers = flags.get("ps_tasks", 0) + flags.get("num_ps_tasks", 0)
    if parameter_servers and ranks == 1:
        return False
    hosts, clones = replicas_asked(flags)
    if "num_workers" in flags:
        # --num_workers counts hosts, each with all its GPUs.
        return ranks % hosts == 0
    return hosts * clones in (1, ranks)
