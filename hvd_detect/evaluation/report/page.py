"""The page that `evaluate --report` writes: one file, with its pictures inside."""

import base64
import hashlib
import io
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from matplotlib.figure import Figure

from hvd_detect.config.keys import flatten
from hvd_detect.errors import InputError
from hvd_detect.evaluation import tables
from hvd_detect.evaluation.advice import WORDS
from hvd_detect.evaluation.extras import Scored
from hvd_detect.evaluation.report import gallery, plots
from hvd_detect.runs.folder import Record
from hvd_detect.system.output_files import MARK, refuse_to_replace, scratch_folder
from hvd_detect.system.private_paths import short_names, without_folders


class _Model(NamedTuple):
    name: str
    scores: dict[str, Any]
    settings: Mapping[str, Any]
    history: list[Record]
    classes: tuple[str, ...]
    threshold: float | None  # a classifier has none
    plots: dict[str, str]
    gallery: gallery.Gallery


class Report:
    def __init__(self, path: Path) -> None:
        refuse_to_replace([path], "--report")
        self._path = path
        self._models: list[_Model] = []

    def add(self, name: str, history: list[Record], scored: Scored, threshold: float) -> None:
        split, predictions, scores, config = scored
        with plots.plain_text():
            figures = {
                "Precision and recall": _png(plots.curves_figure(split, predictions)),
                "Confusion matrix": _png(plots.confusion_figure(split, predictions, threshold)),
            }
        pictures = gallery.choose_pictures(split, predictions, threshold)
        settings, shown = (
            flatten(config) if config else {},
            None if split.whole_images else threshold,
        )
        self._models.append(
            _Model(name, scores, settings, history, split.classes, shown, figures, pictures)
        )

    def write(self) -> None:
        names = short_names([each.name for each in self._models])
        models = [each._replace(name=names[each.name]) for each in self._models]
        script = resources.files(__package__).joinpath("report.js").read_text()
        histories = {each.name: each.history for each in models if each.history}
        with plots.plain_text():
            curves = _png(plots.training_figure(histories)) if histories else ""
        pages = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True
        )
        pages.filters["without_folders"] = without_folders
        page = pages.get_template("report.html").render(
            mark=MARK,
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            models=models,
            classes=list(dict.fromkeys(name for each in models for name in each.classes)),
            columns={k: v for each in models for k, v in tables.all_columns(each.scores).items()},
            differences=_differences(models),
            is_same_data=len({each.scores.get("val_checksum") for each in models}) == 1,
            curves=curves,
            words=WORDS,
            confident=gallery.CONFIDENT,
            cell=tables.cell,
        )
        try:
            self._path.absolute().parent.mkdir(parents=True, exist_ok=True)
            with scratch_folder(self._path.absolute().parent) as scratch:
                (scratch / "page").write_text(page, encoding="utf-8", errors="replace")
                (scratch / "page").replace(self._path)
        except OSError as error:
            raise InputError(
                f"--report {self._path} cannot be written: {error.strerror}."
            ) from error


def _differences(models: list[_Model]) -> dict[str, list[str]]:
    """Each setting in which the models differ, with the value that each has."""

    def text(value: object) -> str:
        if isinstance(value, tuple):
            return f"[{', '.join(map(text, value))}]"
        return value if isinstance(value, str) else str(value).lower()

    keys = dict.fromkeys(key for each in models for key in each.settings)
    rows = {key: [text(each.settings.get(key, "")) for each in models] for key in keys}
    differing = {key: values for key, values in rows.items() if len(set(values)) > 1}
    return {key: list(map(without_folders, values)) for key, values in differing.items()}


def _png(figure: Figure) -> str:
    figure.savefig(content := io.BytesIO(), format="png", dpi=110)
    return base64.b64encode(content.getvalue()).decode()
