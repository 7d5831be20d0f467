"""Scores in words."""

import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from hvd_detect.data.example import Split
from hvd_detect.evaluation.advice import WORDS

_KINDS = {"bbox": "box", "segm": "mask", "keypoints": "point"}


def headline(scores: Mapping[str, Any]) -> str:
    parts = [f"{title} {scores[key]:.3f}" for key, title in _columns(scores).items()]
    return "  ".join(parts) or "no objects to score"


def score_table(scores: Mapping[str, Any]) -> str:
    """A row per class, their mean, and the scores by size of object."""
    columns, classes = all_columns(scores), scores["classes"]
    objects = sum(each["objects"] for each in classes.values())
    rows = [*classes.items(), ("all classes", {**scores, "objects": objects})]
    width = max(len(name) for name, _ in rows)
    counted = "images" if "top1" in scores else "objects"
    lines = [f"{'class':{width}}  {counted:>7}" + _aligned(columns.values())]
    for name, row in rows:
        cells = _aligned(cell(row, key) for key in columns)
        lines.append(f"{name:{width}}  {row['objects']:7}{cells}")
    for kind, word in _KINDS.items():
        if f"{kind}/AP" in scores:
            names = ("AP75", "AP_small", "AP_medium", "AP_large", "AR")
            cells = "  ".join(f"{name} {cell(scores, f'{kind}/{name}')}" for name in names)
            lines.append(f"{word}: {cells}")
    if "voc/mAP" in scores:
        lines.append(f"VOC: mAP {scores['voc/mAP']:.3f}  by 11 points {scores['voc/mAP07']:.3f}")
    if "errors" in scores:
        losses = (f"{WORDS[key].title} {loss:.3f}" for key, loss in scores["errors"].items())
        lines += [f"AP50 lost to: {',  '.join(losses)}", *textwrap.wrap(scores["advice"], 100)]
    return "\n".join(lines)


def comparison(records: Mapping[str, Mapping[str, Any]]) -> str:
    """A row for each model, by its name."""
    columns = {key: title for x in records.values() for key, title in all_columns(x).items()}
    width = max(map(len, records))
    lines = [" " * width + _aligned(columns.values())]
    for name, record in records.items():
        lines.append(f"{name:{width}}" + _aligned(cell(record, key) for key in columns))
    return "\n".join(lines)


def all_columns(scores: Mapping[str, Any]) -> dict[str, str]:
    """The titles of the scores that each class has, by key."""
    balance = {"threshold": "threshold", "precision": "precision", "recall": "recall", "f1": "F1"}
    return _columns(scores) | {key: title for key, title in balance.items() if key in scores}


def limit_warning(split: Split, limit: int, per_class: bool = False) -> str | None:
    """Warns of objects beyond a model's limit for an image, or the scorer's for a class in one."""
    objects, images = split.examples.objects, len(split.examples)
    image, labels = objects.image[~objects.ignored], objects.labels[~objects.ignored]
    groups, counts = np.unique(image + images * labels.astype(int) * per_class, return_counts=True)
    beyond = np.bincount(groups % max(images, 1), np.maximum(counts - limit, 0)).astype(int)
    if not beyond.any():
        return None
    total, most = len(labels), counts.max()
    fix = (
        f"model.detections.limit={2 * most}, and for a two-stage model model.rpn.proposals no lower"
    )
    return (
        f"{np.count_nonzero(beyond)} of {images} images in {split.source} hold more objects "
        f"than the limit of {limit} detections, so {beyond.sum()} of {total} objects cannot be "
        f"found, which caps the score. To lift it, set "
        + (f"scoring.limit={2 * most}." if per_class else f"{fix}.")
    )


def _columns(scores: Mapping[str, Any]) -> dict[str, str]:
    titles = {
        f"{k}/{name}": f"{word} {name}" for k, word in _KINDS.items() for name in ("AP", "AP50")
    }
    titles |= {"top1": "top-1", "top5": "top-5"}
    return {key: title for key, title in titles.items() if key in scores}


def _aligned(cells: Iterable[str]) -> str:
    return "".join(f" {text:>10}" for text in cells)


def cell(scores: Mapping[str, Any], key: str) -> str:
    return format(scores[key], "g" if key == "threshold" else ".3f") if key in scores else "-"
