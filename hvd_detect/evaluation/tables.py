"""Puts scores into words and tables."""

import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np

from hvd_detect.data.example import Split
from hvd_detect.evaluation.advice import WORDS
from hvd_detect.system import console

# Our word for each kind of COCO's scores.
_KINDS = {"bbox": "box", "segm": "mask", "keypoints": "point"}
_DETAILS = "AP75", "AP_small", "AP_medium", "AP_large", "AR"
_AT_THRESHOLD = {"threshold": "threshold", "precision": "precision", "recall": "recall", "f1": "F1"}


def headline(scores: Mapping[str, Any]) -> str:
    """Returns the main scores on one line."""
    parts = [f"{title} {scores[key]:.3f}" for key, title in _main_columns(scores).items()]
    return "  ".join(parts) or "no objects to score"


def score_table(scores: Mapping[str, Any]) -> str:
    """Returns a row for each class and one for their mean, and then the further scores."""
    columns = all_columns(scores)
    classes = scores["classes"]
    all_objects = sum(of_class["objects"] for of_class in classes.values())
    rows: list[list[object]] = [
        ["class", "images" if "top1" in scores else "objects", *columns.values()]
    ]
    for name, of_class in classes.items():
        rows.append([name, of_class["objects"], *_cells(of_class, columns)])
    rows.append(["all classes", all_objects, *_cells(scores, columns)])

    lines = [console.table(rows)]
    for kind, word in _KINDS.items():
        if f"{kind}/AP" in scores:
            details = "  ".join(f"{name} {cell(scores, f'{kind}/{name}')}" for name in _DETAILS)
            lines.append(f"{word}: {details}")
    if "voc/mAP" in scores:
        lines.append(f"VOC: mAP {scores['voc/mAP']:.3f}  by 11 points {scores['voc/mAP07']:.3f}")
    if "errors" in scores:
        losses = (f"{WORDS[key].title} {loss:.3f}" for key, loss in scores["errors"].items())
        lines.append(f"AP50 lost to: {',  '.join(losses)}")
        lines += textwrap.wrap(scores["advice"], 100)
    return "\n".join(lines)


def comparison(scores_by_name: Mapping[str, Mapping[str, Any]]) -> str:
    """Returns a table with a row for each model."""
    columns: dict[str, str] = {}
    for scores in scores_by_name.values():
        columns |= all_columns(scores)
    rows = [["", *columns.values()]]
    for name, scores in scores_by_name.items():
        rows.append([name, *_cells(scores, columns)])
    return console.table(rows)


def all_columns(scores: Mapping[str, Any]) -> dict[str, str]:
    """Returns the titles of the scores that each class has, by their keys."""
    at_threshold = {key: title for key, title in _AT_THRESHOLD.items() if key in scores}
    return _main_columns(scores) | at_threshold


def cell(scores: Mapping[str, Any], key: str) -> str:
    """Formats one score. A threshold keeps all its digits, so that a user can type it."""
    if key not in scores:
        return "-"
    return format(scores[key], "g" if key == "threshold" else ".3f")


def limit_warning(split: Split, limit: int, per_class: bool = False) -> str | None:
    """Words a warning if a limit on the detections leaves objects that cannot be found.

    A model's limit is for an image. The scorer's is `per_class`: for each class in an image.
    """
    objects = split.examples.objects
    image_count = len(split.examples)
    is_counted = ~objects.ignored
    # The objects that share a limit get one number, from which their image can be told again.
    group_of_object = objects.image[is_counted]
    if per_class:
        group_of_object = group_of_object + image_count * objects.labels[is_counted].astype(int)
    groups, counts = np.unique(group_of_object, return_counts=True)
    image_of_group = groups % max(image_count, 1)
    excess_by_image = np.bincount(image_of_group, np.maximum(counts - limit, 0)).astype(int)
    if not excess_by_image.any():
        return None
    enough = 2 * counts.max()
    if per_class:
        fix = f"scoring.limit={enough}"
    else:
        fix = (
            f"model.detections.limit={enough}, and for a two-stage model model.rpn.proposals no "
            "lower"
        )
    return (
        f"{np.count_nonzero(excess_by_image)} of {image_count} images in {split.source} hold more "
        f"objects than the limit of {limit} detections, so {excess_by_image.sum()} of "
        f"{is_counted.sum()} objects cannot be found, which caps the score. To lift it, set {fix}."
    )


def _main_columns(scores: Mapping[str, Any]) -> dict[str, str]:
    titles = {}
    for kind, word in _KINDS.items():
        titles[f"{kind}/AP"] = f"{word} AP"
        titles[f"{kind}/AP50"] = f"{word} AP50"
    titles |= {"top1": "top-1", "top5": "top-5"}
    return {key: title for key, title in titles.items() if key in scores}


def _cells(scores: Mapping[str, Any], columns: Mapping[str, str]) -> list[str]:
    return [cell(scores, key) for key in columns]
