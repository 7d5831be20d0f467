"""`convert pipeline.config --to yaml`: our config and the report, without the data."""

from pathlib import Path
from typing import Any

import yaml

from hvd_detect.config.keys import FIELDS
from hvd_detect.config.loading import make_config
from hvd_detect.errors import InputError
from hvd_detect.models.registry import spec_of
from hvd_detect.od_api.pipeline import translate_pipeline
from hvd_detect.od_api.pipeline_file import read_pipeline
from hvd_detect.od_api.translated_job import fit_batch
from hvd_detect.system import console


def convert_pipeline(source: Path, folder: Path) -> None:
    job = translate_pipeline(read_pipeline(source), str(source), {})
    fitted, job.report.notes[:] = fit_batch(job, {}, ranks=1, resumed=None)
    settings = job.checked(fitted)
    try:
        translated = make_config(settings)
        spec_of(translated.model).validate(translated)
    except InputError as error:
        raise InputError(f"{source}, as translated: {error}") from None
    nested: dict[str, Any] = {}
    for key in (
        key for key in FIELDS if settings.get(key) != FIELDS[key].default and key in settings
    ):
        *sections, name = key.split(".")
        section = nested
        for each in sections:
            section = section.setdefault(each, {})
        section[name] = settings[key]
    config, report = folder / "config.yaml", folder / "report.txt"
    if taken := [file for file in (config, report) if file.exists()]:
        raise InputError(f"{taken[0]} exists, and is left untouched. Name another --output.")
    text = yaml.safe_dump(nested, sort_keys=False, allow_unicode=True, default_flow_style=None)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        report.write_text(job.report.whole(), encoding="utf-8", errors="replace")
        config.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}.") from error
    console.say("\n".join([job.report.brief(), *job.report.notes]))
    for warning in job.report.warnings:
        console.warn(f"{source}: {warning}")
    console.say(f"\nconfig  {config}\nreport  {report}")
