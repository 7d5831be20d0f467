"""Runs `convert pipeline.config --to yaml`, which writes our config and a report."""

from pathlib import Path
from typing import Any

import yaml

from hvd_detect.config.keys import FIELDS
from hvd_detect.config.loading import Settings, make_config
from hvd_detect.errors import InputError
from hvd_detect.models.registry import spec_of
from hvd_detect.od_api.pipeline import translate_pipeline
from hvd_detect.od_api.pipeline_file import read_pipeline
from hvd_detect.od_api.translated_job import fit_batch
from hvd_detect.system import console
from hvd_detect.system.output_files import drafting


def convert_pipeline(source: Path, folder: Path) -> None:
    """Writes config.yaml and report.txt into `folder`. The pipeline's data need not exist."""
    job = translate_pipeline(read_pipeline(source), str(source), overrides={})
    fitted, notes = fit_batch(job, overrides={}, ranks=1, resumed=None)
    job.report.notes.extend(notes)
    settings = job.checked(fitted)
    try:
        config = make_config(settings)
        spec_of(config.model).validate(config)
    except InputError as error:
        raise InputError(f"{source}, as translated: {error}") from None

    config_path = folder / "config.yaml"
    report_path = folder / "report.txt"
    for path in (config_path, report_path):
        if path.exists():
            raise InputError(f"{path} exists, and is left untouched. Name another --output.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with drafting(config_path) as config_draft, drafting(report_path) as report_draft:
            config_draft.write_text(_as_yaml(settings), encoding="utf-8")
            report_draft.write_text(job.report.whole(), encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}.") from error

    console.say("\n".join([job.report.brief(), *notes]))
    for warning in job.report.warnings:
        console.warn(f"{source}: {warning}")
    written = [("config", config_path), ("report", report_path)]
    console.say("\n" + console.table(written, text_columns=2))


def _as_yaml(settings: Settings) -> str:
    """Returns a config file with the settings that differ from our defaults, in our order."""
    nested: dict[str, Any] = {}
    for key, field in FIELDS.items():
        if key not in settings or settings[key] == field.default:
            continue
        *section_names, name = key.split(".")
        section = nested
        for section_name in section_names:
            section = section.setdefault(section_name, {})
        section[name] = settings[key]
    return yaml.safe_dump(nested, sort_keys=False, allow_unicode=True, default_flow_style=None)
