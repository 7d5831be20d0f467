"""From an old job's command line to a request for a training."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hvd_detect import console
from hvd_detect.config.loading import Settings, make_config
from hvd_detect.distributed.launch import read_launch
from hvd_detect.errors import InputError
from hvd_detect.legacy import flags as known
from hvd_detect.legacy.flags import Flags, is_pipeline
from hvd_detect.legacy.job import Job, fit_batch, has_imagenet_weights
from hvd_detect.legacy.pipeline import translate_pipeline
from hvd_detect.legacy.pipeline_file import read_pipeline
from hvd_detect.legacy.report import HONOURED, WITHOUT_EFFECT, Line
from hvd_detect.legacy.slim import fit_slim, translate_slim
from hvd_detect.models.registry import spec_of
from hvd_detect.stored import checkpoints
from hvd_detect.training.request import Paths, Request, as_list, make_request
from hvd_detect.weights.zoo.finding import latest_prefix

_SECTIONS = {"model_config_path": "model", "train_config_path": "train_config"}
_SECTIONS |= {"input_config_path": "train_input_reader"}
_USED = {"pipeline_config_path", "model_dir", "train_dir", "num_train_steps", "checkpoint_every_n"}
_USED |= {*_SECTIONS, "clone_on_cpu", "num_clones", "worker_replicas"}
_UNFINISHED = re.compile(r"PATH_TO_BE_CONFIGURED|\$\{?\w+\}?|^[A-Za-z]:/")


@dataclass(frozen=True, kw_only=True)
class TranslatedRequest(Request):
    """An old job, whose batch and schedule are settled once the number of ranks is known."""

    job: Job
    slim_flags: Flags | None

    def fit(self, ranks: int, quietly: bool = False) -> Settings:
        """The settings that follow from the ranks, the data and the run that resumes."""
        job, output = self.job, self.output
        old = checkpoints.last_good_state(output, with_tensors=False)[0]
        source = (job.settings | self.overrides).get("model.init_from")
        theirs = None if old else latest_prefix(output)
        if theirs and not (source and Path(source).resolve().is_relative_to(output.resolve())):
            raise InputError(
                f"{output} holds a TensorFlow training, which cannot be resumed here. To go on "
                f"from its weights, name another folder, and add "
                + shlex.quote(f"model.init_from={theirs}")
            )
        if self.slim_flags is None:
            settings, notes = fit_batch(job, self.overrides, ranks, old.config if old else None)
        else:
            settings, notes = fit_slim(job, self.slim_flags, self.overrides), []
        job.report.notes[:] = notes
        if not quietly:
            console.say(f"{job.report.brief()}\n  every field: {output / 'translation.txt'}")
            for warning in job.report.warnings:
                console.warn(f"{job.report.source}: {warning}")
            console.say("\n".join([*notes, ""]))
        return job.checked(settings)

    def fitted_by(self, settings: Settings) -> Request:
        """The plain request that training takes."""
        from hvd_detect.legacy.dashboards import Dashboards  # imports TensorBoard

        loggers = (Dashboards(self.job.report.whole()),)
        given = self.from_file, self.overrides, self.output, self.profile
        return Request(
            *given,
            loggers,
            settings,
            read_pipeline=self.read_pipeline,
            is_default_output=self.is_default_output,
            is_translated=True,
        )


def translate_request(
    config: str | None,
    data: Paths,
    val: Paths,
    output: str | None,
    overrides: Sequence[str],
    profile: bool,
    flags: Flags,
) -> Request:
    """`make_request` for a pipeline config, or with old `flags`."""
    if config and is_pipeline(config):
        flags, config = {"pipeline_config_path": config} | flags, None
    is_pipelines = flags.keys() & {"pipeline_config_path", *_SECTIONS}
    is_slims = not is_pipelines and bool(flags.keys() & known.SLIM.keys() - {"train_dir"})
    _refuse_strays(flags, config, bool(is_pipelines), is_slims)
    if flags.get("clone_on_cpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    folders = [flags[name] for name in ("model_dir", "train_dir") if name in flags]
    if len({*folders, *([output] if output is not None else [])}) > 1:
        raise InputError("name the run's folder once: --model_dir, --train_dir or --output.")
    output = next(iter(folders), output)
    if output is None and (is_pipelines or is_slims):
        source = Path(flags.get("pipeline_config_path") or flags.get("model_name", "slim"))
        output = (
            f"runs/{source.resolve().parent.name if source.stem == 'pipeline' else source.stem}"
        )
    request = make_request(config, data, val, output, overrides, profile)
    if not (is_pipelines or is_slims):
        return request
    job = _translate(flags, request.overrides, is_slims)
    _give_way_to(job, request.overrides)
    _require_finished_paths(job, request.overrides)
    translated = make_config(job.checked() | request.overrides)
    spec_of(translated.model).validate(translated)
    return TranslatedRequest(
        job.checked(),
        request.overrides,
        request.output,
        profile,
        is_default_output=request.is_default_output,
        job=job,
        slim_flags=flags if is_slims else None,
    )


def evaluation_arguments(flags: Flags, data: Paths, overrides: Sequence[str]) -> list[str]:
    """The arguments of `evaluate`: with --checkpoint_dir, model_main scores and does not train."""
    patience = f"--patience={flags.get('eval_timeout', 3600)}"
    words = [flags["checkpoint_dir"], *([] if flags.get("run_once") else ["--watch", patience])]
    if not data and "pipeline_config_path" in flags:
        job = _translate(flags, {}, is_slims=False)
        key = "data.path" if flags.get("eval_training_data") else "data.val"
        data = job.settings.get(key)
        _require_finished_paths(job._replace(fields={key: job.fields[key]} if data else {}), {})
    return [*words, *(f"--data={path}" for path in as_list(data)), *overrides]


def _refuse_strays(flags: Flags, config: str | None, is_pipelines: bool, is_slims: bool) -> None:
    expected = known.PIPELINE if is_pipelines else known.SLIM if is_slims else {"train_dir": str}
    allowed = {*expected, *known.LAUNCH, *known.LOGGING, *(["model_dir"] if not is_slims else [])}
    if strays := [name for name in flags if name not in allowed]:
        raise InputError(
            f"--{strays[0]} is TF-slim's, and does not go with a pipeline config. Set it in there."
            if is_pipelines
            else f"--{strays[0]} goes with --pipeline_config_path."
        )
    if config and (is_pipelines or is_slims):
        raise InputError("--config describes the whole job, and so do the old flags. Give one.")


def _translate(flags: Flags, overrides: Settings, is_slims: bool) -> Job:
    if is_slims:
        job = translate_slim(flags, overrides)
    else:
        message, files = None, {"pipeline_config_path": "", **_SECTIONS}
        given = [name for name in files if name in flags]
        for name in given:
            if not flags[name]:
                raise InputError(f"--{name} is empty. Is a shell variable unset?")
            message = read_pipeline(Path(flags[name]).expanduser(), message, files[name])
        job = translate_pipeline(message, flags[given[0]], overrides, flags.get("num_train_steps"))
        if "checkpoint_every_n" in flags:
            job.settings["train.checkpoint_every"] = flags["checkpoint_every_n"]
    unused = WITHOUT_EFFECT, "the launcher starts the ranks, and one job trains, scores and logs"
    job.report.lines.extend(
        Line(f"--{name}", str(value), *((HONOURED, "") if name in _USED else unused))
        for name, value in flags.items()
        if not (is_slims and name in known.SLIM)
    )
    return job


def _give_way_to(job: Job, overrides: Settings) -> None:
    label_map = job.settings.get("data.label_map")
    if "data.path" in overrides and label_map and not Path(label_map).expanduser().exists():
        # --data finds its own label map.
        del job.settings["data.label_map"]
    for key, field in job.fields.items():
        if key in overrides or key not in job.settings:
            job.report.overrule(field, "the command line replaces it")


def _require_finished_paths(job: Job, overrides: Settings) -> None:
    faults = [
        f"  {field}: {path}"
        for key, field in job.fields.items()
        if key not in overrides
        and _UNFINISHED.search(path := job.settings.get(key) or "")
        and not Path(path).exists()
    ]
    if faults:
        offer = "\nFor ImageNet weights in place of the checkpoint, add model.weights=auto."
        if not has_imagenet_weights(job.settings):
            offer = "\nTo start from scratch in place of the checkpoint, add model.weights=none."
        raise InputError(
            f"{job.report.source} has a placeholder, a variable or a Windows drive in these paths. "
            "Write them as they are on this machine:\n"
            + "\n".join(faults)
            + (offer if any("fine_tune" in fault for fault in faults) else "")
        )


def check_launch(flags: Flags, words: Sequence[str]) -> None:
    launch = read_launch()
    if not launch.elastic:
        known.check_launch(flags, words, launch.size)
