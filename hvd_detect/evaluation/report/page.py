"""The page that `evaluate --report` writes: one file, with its pictures inside."""

import base64
import hashlib
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from hvd_detect.config.keys import flatten
from hvd_detect.errors import InputError
from hvd_detect.evaluation import tables
from hvd_detect.evaluation.advice import WORDS
from hvd_detect.evaluation.optional_outputs import Scored
from hvd_detect.evaluation.report import gallery, plots
from hvd_detect.runs.folder import Record
from hvd_detect.system.output_files import drafting, refuse_to_replace
from hvd_detect.system.pages import fill_template, png_in_base64
from hvd_detect.system.private_paths import short_names, without_folders


class _Model(NamedTuple):
    """All that the page shows of one model."""

    name: str
    scores: dict[str, Any]
    settings: Mapping[str, Any]
    history: list[Record]
    classes: tuple[str, ...]
    threshold: float | None  # a classifier has none
    plots: dict[str, str]  # PNGs in Base64, by their titles
    gallery: gallery.Gallery


class Report:
    """Gathers the results of one or more models, and then writes them as one page."""

    def __init__(self, path: Path) -> None:
        refuse_to_replace([path], "--report")
        self._path = path
        self._models: list[_Model] = []

    def add(self, name: str, history: list[Record], scored: Scored, threshold: float) -> None:
        """Adds a model. `history` is what its training has logged, if anything."""
        split = scored.split
        predictions = scored.predictions
        pixel_range = scored.config.data.pixel_range if scored.config else "each"
        with plots.plain_text():
            figures = {
                "Precision and recall": png_in_base64(plots.curves_figure(split, predictions)),
                "Confusion matrix": png_in_base64(
                    plots.confusion_figure(split, predictions, threshold)
                ),
            }
        model = _Model(
            name=name,
            scores=scored.scores,
            settings=flatten(scored.config) if scored.config else {},
            history=history,
            classes=split.classes,
            threshold=None if split.whole_images else threshold,
            plots=figures,
            gallery=gallery.choose_pictures(split, predictions, threshold, pixel_range),
        )
        self._models.append(model)

    def write(self) -> None:
        page = self._render()
        path = self._path.absolute()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with drafting(path) as draft:
                draft.write_text(page, encoding="utf-8", errors="replace")
        except OSError as error:
            raise InputError(
                f"--report {self._path} cannot be written: {error.strerror}."
            ) from error

    def _render(self) -> str:
        names = short_names([model.name for model in self._models])
        models = [model._replace(name=names[model.name]) for model in self._models]
        verdicts = [
            tables.verdict(model.name, models[0].name, model.scores)
            for model in models
            if "comparison" in model.scores
        ]
        columns: dict[str, str] = {}
        for model in models:
            columns |= tables.all_columns(model.scores)
        histories = {model.name: model.history for model in models if model.history}
        with plots.plain_text():
            training_curves = png_in_base64(plots.training_figure(histories)) if histories else ""
        # The page's security policy lets only the script with this hash run.
        script = resources.files(__package__).joinpath("report.js").read_text()
        script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()

        return fill_template(
            "evaluation/report/report.html",
            script=script,
            script_hash=script_hash,
            models=models,
            classes=list(dict.fromkeys(name for model in models for name in model.classes)),
            columns=columns,
            differences=_differences(models),
            is_same_data=len({model.scores.get("val_checksum") for model in models}) == 1,
            curves=training_curves,
            words=WORDS,
            confident=gallery.CONFIDENT,
            tables=tables,
            cell=tables.cell,
            verdicts=verdicts,
        )


def _differences(models: list[_Model]) -> dict[str, list[str]]:
    """Returns each setting in which the models differ, with the value that each model has."""
    differences = {}
    for key in dict.fromkeys(key for model in models for key in model.settings):
        values = [_setting_text(model.settings.get(key, "")) for model in models]
        if len(set(values)) > 1:
            differences[key] = [without_folders(value) for value in values]
    return differences


def _setting_text(value: object) -> str:
    """Writes a setting's value as a user would type it."""
    if isinstance(value, tuple):
        return f"[{', '.join(map(_setting_text, value))}]"
    return value if isinstance(value, str) else str(value).lower()
