"""Precision-recall curves, a confusion matrix and training curves, as pictures."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from hvd_detect.data.example import Split
from hvd_detect.errors import InputError
from hvd_detect.evaluation.metrics.matching import overlaps
from hvd_detect.evaluation.metrics.voc import LEAST_IOU, curves
from hvd_detect.evaluation.predictions import Prediction
from hvd_detect.runs.folder import Record, main_score
from hvd_detect.system.output_files import MARK, refuse_to_replace

_MOST_CURVES, _MOST_CLASSES = 20, 40
_CURVES, _CONFUSION = "precision_recall.png", "confusion.png"


def write_plots(
    split: Split, predictions: Sequence[Prediction], threshold: float, folder: Path
) -> None:
    refuse_to_replace([folder / _CURVES, folder / _CONFUSION], "--plots")
    with plain_text():
        figures = {
            _CURVES: curves_figure(split, predictions),
            _CONFUSION: confusion_figure(split, predictions, threshold),
        }
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for name, figure in figures.items():
                figure.savefig(folder / name, dpi=120, metadata={"Title": MARK})
        except OSError as error:
            raise InputError(f"--plots {folder} cannot be written: {error.strerror}.") from error


@contextmanager
def plain_text() -> Iterator[None]:
    """A class named "$5 note" is text, not a formula. One in another script raises no warning."""
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def confusion(split: Split, predictions: Sequence[Prediction], threshold: float) -> np.ndarray:
    """Counts, [true class, predicted class]. The last of each stands for nothing.

    An object counts under its best class. A second guess at its class is no false alarm.
    """
    counts = np.zeros((len(split.classes) + 1,) * 2, int)
    for example, found in zip(split.examples, predictions, strict=True):
        order = np.argsort(-found.scores, kind="stable")
        chosen = order[:1] if split.whole_images else order[found.scores[order] >= threshold]
        ious, missed = overlaps(found.boxes, example.boxes), ~example.ignored
        answers = np.full(len(missed), -1)
        for slot in chosen:
            is_excuse = example.ignored | ((answers >= 0) & (answers != found.labels[slot]))
            candidates = ious[slot] * missed
            if candidates.max(initial=0) >= LEAST_IOU:
                missed[candidates.argmax()], answers[candidates.argmax()] = (
                    False,
                    found.labels[slot],
                )
                counts[example.labels[candidates.argmax()], found.labels[slot]] += 1
            elif ious[slot, is_excuse].max(initial=0) < LEAST_IOU:
                counts[-1, found.labels[slot]] += 1
        np.add.at(counts[:, -1], example.labels[missed], 1)
    return counts


def curves_figure(split: Split, predictions: Sequence[Prediction]) -> Figure:
    figure = Figure((8, 5), layout="constrained")
    axes, found = figure.subplots(), curves(split, predictions)
    names = sorted(found, key=lambda name: found[name].area)[:_MOST_CURVES][::-1]
    lines = []
    for number, curve in enumerate(map(found.__getitem__, names)):
        recall = np.r_[0, curve.recall, curve.recall[-1:]]
        precision = np.r_[curve.precision[:1], curve.precision, 0]
        lines += axes.step(recall, precision, linestyle="-" if number < 10 else "--")
    title = "Precision and recall" + (f" at IoU {LEAST_IOU}" if not split.whole_images else "")
    title += f": the {len(names)} worst classes" if len(names) < len(found) else ""
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.01), ylim=(0, 1.02), title=title)
    axes.grid(alpha=0.3)
    labels = [f"{found[name].area:.2f}  {name[:30]}" for name in names]
    figure.legend(lines, labels, title="AP", loc="outside right upper")
    return figure


def confusion_figure(split: Split, predictions: Sequence[Prediction], threshold: float) -> Figure:
    counts = confusion(split, predictions, threshold)
    wrong = counts.sum(axis=1) - counts.diagonal()
    shown = np.sort(np.argsort(-wrong[:-1], kind="stable")[:_MOST_CLASSES]).tolist()
    title = (
        f"The {len(shown)} classes with most errors. " if len(shown) < len(split.classes) else ""
    )
    names = [split.classes[label][:30] for label in shown]
    if not split.whole_images:
        shown, names = [*shown, len(split.classes)], [*names, "(nothing)"]
        title += f"Scores from {threshold:g}, IoU from {LEAST_IOU}"
    fractions = (counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))[np.ix_(shown, shown)]
    side = 3.5 + 0.42 * len(shown)
    figure = Figure((side, side), layout="constrained")
    axes = figure.subplots()
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts[np.ix_(shown, shown)]):
        colour = "white" if fractions[row, column] > 0.55 else "black"
        axes.text(column, row, str(count or ""), ha="center", va="center", color=colour, size=9)
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="predicted", ylabel="true", title=title)
    return figure


def training_figure(histories: Mapping[str, list[Record]]) -> Figure:
    """Each run's loss, score and rate. Against images, runs with other batches line up."""
    figure = Figure((12, 3.6), layout="constrained")
    panels, lines = figure.subplots(1, 3, sharex=True), []
    for records in histories.values():
        steps, scores = ([x for x in records if x["kind"] == kind] for kind in ("train", "val"))
        images = [each["images"] for each in steps]
        lines += panels[0].plot(images, [each["loss"] for each in steps])
        panels[1].plot([each["images"] for each in scores], list(map(main_score, scores)), ".-")
        panels[2].plot(images, [each["learning_rate"] for each in steps])
    titles = "Training loss", "Validation AP, or top-1", "Learning rate"
    for axes, title in zip(panels, titles, strict=True):
        axes.set(title=title, xlabel="images seen", ylim=(0, None))
        axes.locator_params(axis="x", nbins=5)
        axes.grid(alpha=0.3)
    if len(histories) > 1:
        figure.legend(
            lines, [name[-40:] for name in histories], loc="outside lower center", ncols=4
        )
    return figure
