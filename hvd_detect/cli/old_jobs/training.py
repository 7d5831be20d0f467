"""From an old job's command line to a request for a training."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import text_format

from hvd_detect.config.keys import DATA_PATH_KEYS
from hvd_detect.config.loading import Settings, as_texts, edits, make_config, settings_from
from hvd_detect.config.schema import Config
from hvd_detect.distributed.launch import read_launch
from hvd_detect.errors import InputError
from hvd_detect.models.registry import spec_of
from hvd_detect.od_api import flags as known
from hvd_detect.od_api.flags import Flags, is_pipeline
from hvd_detect.od_api.pipeline import translate_pipeline
from hvd_detect.od_api.pipeline_file import pipeline_type, read_pipeline
from hvd_detect.od_api.report import HONOURED, WITHOUT_EFFECT, Line
from hvd_detect.od_api.slim import fit_slim, translate_slim
from hvd_detect.od_api.translated_job import Job, fit_batch, has_imagenet_weights
from hvd_detect.runs import checkpoints
from hvd_detect.runs.checkpoints import State
from hvd_detect.system import console
from hvd_detect.training.planning.request import Paths, Request, Translation, as_list, make_request
from hvd_detect.weights.tensorflow.finding import latest_prefix

_SECTIONS = {"model_config_path": "model", "train_config_path": "train_config"}
_SECTIONS |= {"input_config_path": "train_input_reader"}
_FILES = {"pipeline_config_path": "", **_SECTIONS}
_USED = {"pipeline_config_path", "model_dir", "train_dir", "num_train_steps", "checkpoint_every_n"}
_USED |= {*_SECTIONS, "clone_on_cpu", "num_clones", "worker_replicas"}
_UNFINISHED = re.compile(r"PATH_TO_BE_CONFIGURED|\$\{?\w+\}?|^[A-Za-z]:/")


class _Source(NamedTuple):
    """All that a translation follows from."""

    flags: Flags
    pipeline: str | None  # the pipeline config as text; None for TF-slim's flags
    overrides: Settings

    def translate(self) -> Job:
        flags = self.flags
        if self.pipeline is None:
            job = translate_slim(flags, self.overrides)
        else:
            message = text_format.Parse(self.pipeline, pipeline_type()())
            name = next(flags[name] for name in _FILES if name in flags)
            job = translate_pipeline(message, name, self.overrides, flags.get("num_train_steps"))
            if "checkpoint_every_n" in flags:
                job.settings["train.checkpoint_every"] = flags["checkpoint_every_n"]
        unused = (
            WITHOUT_EFFECT,
            "the launcher starts the ranks, and one job trains, scores and logs",
        )
        job.report.lines.extend(
            Line(f"--{name}", str(value), *((HONOURED, "") if name in _USED else unused))
            for name, value in flags.items()
            if not (self.pipeline is None and name in known.SLIM)
        )
        _give_way_to(job, self.overrides)
        return job

    def fit(self, job: Job, ranks: int, resumed: Config | None) -> tuple[Settings, list[str]]:
        """The settings that follow from the ranks and the data, and notes for the user."""
        if self.pipeline is None:
            return fit_slim(job, self.flags, self.overrides), []
        return fit_batch(job, self.overrides, ranks, resumed)

    def fitted_settings(self, ranks: int, resumed: Config) -> Settings:
        job = self.translate()
        return job.checked(self.fit(job, ranks, resumed)[0])

    def describe(self) -> dict[str, Any]:
        return self._asdict() | {"overrides": as_texts(self.overrides)}

    @staticmethod
    def recorded_in(state: State | None) -> "_Source | None":
        recorded = state and state.config_file
        if not (recorded and "pipeline" in recorded):
            return None
        overrides = settings_from(recorded["overrides"], "state.json")
        return _Source(recorded["flags"], recorded["pipeline"], overrides)


@dataclass(frozen=True, kw_only=True)
class TranslatedRequest(Request):
    """An old job, whose batch and schedule are settled once the number of ranks is known."""

    job: Job
    source: _Source

    def fit(self, ranks: int, quietly: bool = False) -> Translation:
        """The translation, with what follows from the ranks, the data and the run that resumes."""
        job = self.job
        old = checkpoints.last_good_state(self.output, with_tensors=False)[0]
        if not old:
            self._refuse_tensorflows_training()
        fitted, notes = self.source.fit(job, ranks, old.config if old else None)
        job.report.notes[:] = notes
        if not quietly:
            console.say(f"{job.report.brief()}\n  every field: {self.output / 'translation.txt'}")
            for warning in job.report.warnings:
                console.warn(f"{job.report.source}: {warning}")
            console.say("\n".join([*notes, ""]))

        source = self.source
        changes = None
        if old and (earlier := _Source.recorded_in(old)):
            # What was overridden once stays so, as in any resumed run.
            source = source._replace(overrides=earlier.overrides | source.overrides)
            changes = _edits_between(earlier, source, ranks, old.config)
        return Translation(job.checked(), source.describe(), job.checked(fitted), changes)

    def fitted_by(self, translation: Translation) -> Request:
        """The plain request that training takes."""
        from hvd_detect.cli.old_jobs.dashboards import Dashboards  # imports TensorBoard

        return Request(
            file=translation,
            overrides=self.overrides,
            output=self.output,
            profile=self.profile,
            loggers=(Dashboards(self.job.report.whole()),),
            read_pipeline=self.read_pipeline,
            is_default_output=self.is_default_output,
        )

    def _refuse_tensorflows_training(self) -> None:
        output = self.output
        theirs = latest_prefix(output)
        source = self.settings.get("model.init_from")
        if theirs and not (source and Path(source).resolve().is_relative_to(output.resolve())):
            raise InputError(
                f"{output} holds a TensorFlow training, which cannot be resumed here. To go on "
                f"from its weights, name another folder, and add "
                + shlex.quote(f"model.init_from={theirs}")
            )


def _edits_between(earlier: _Source, now: _Source, ranks: int, resumed: Config) -> Settings:
    """What the user has changed. Both are translated now, so a better translation is no change."""
    if earlier == now:
        return {}
    # The data may have moved since, and TF-slim's schedule needs its size.
    places = {key: now.overrides[key] for key in DATA_PATH_KEYS if key in now.overrides}
    folder = {name: now.flags[name] for name in ["dataset_dir"] if name in now.flags}
    earlier = _Source(earlier.flags | folder, earlier.pipeline, earlier.overrides | places)
    return edits(earlier.fitted_settings(ranks, resumed), now.fitted_settings(ranks, resumed))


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
        path = Path(flags.get("pipeline_config_path") or flags.get("model_name", "slim"))
        output = f"runs/{path.resolve().parent.name if path.stem == 'pipeline' else path.stem}"
    request = make_request(config, data, val, output, overrides, profile)
    if not (is_pipelines or is_slims):
        return request
    source = _Source(flags, None if is_slims else _read_pipeline_text(flags), request.overrides)
    job = source.translate()
    _require_finished_paths(job, request.overrides)
    translated = make_config(job.checked() | request.overrides)
    spec_of(translated.model).validate(translated)
    return TranslatedRequest(
        Translation(job.checked(), source.describe(), {}, None),
        request.overrides,
        request.output,
        profile,
        is_default_output=request.is_default_output,
        job=job,
        source=source,
    )


def evaluation_arguments(flags: Flags, data: Paths, overrides: Sequence[str]) -> list[str]:
    """The arguments of `evaluate`: with --checkpoint_dir, model_main scores and does not train."""
    patience = f"--patience={flags.get('eval_timeout', 3600)}"
    words = [flags["checkpoint_dir"], *([] if flags.get("run_once") else ["--watch", patience])]
    if not data and "pipeline_config_path" in flags:
        job = _Source(flags, _read_pipeline_text(flags), {}).translate()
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


def _read_pipeline_text(flags: Flags) -> str:
    """The pipeline config that the flags' files make up, in protobuf's own spelling."""
    message = None
    for name in _FILES:
        if name not in flags:
            continue
        if not flags[name]:
            raise InputError(f"--{name} is empty. Is a shell variable unset?")
        message = read_pipeline(Path(flags[name]).expanduser(), message, _FILES[name])
    return text_format.MessageToString(message)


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
