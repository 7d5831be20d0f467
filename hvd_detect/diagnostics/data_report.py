"""The page that `check_data --report` writes: one file, with its pictures inside."""

import base64
import io
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL.Image import Image

from hvd_detect.data.checks.survey import Survey
from hvd_detect.data.example import Split
from hvd_detect.data.images import load_picture
from hvd_detect.data.loading.crowded import thinned
from hvd_detect.data.outlines import to_rle
from hvd_detect.data.problems import DataError
from hvd_detect.errors import InputError
from hvd_detect.evaluation.predictions import Prediction
from hvd_detect.inference.drawing import draw
from hvd_detect.system.output_files import MARK, refuse_to_replace
from hvd_detect.system.private_paths import without_folders

_PICTURES, _PROBLEMS_SHOWN, _MOST_DRAWN = 12, 1000, 1000
# A box's side, as a percentage of its image's longer side: that is what resizing keeps.
_SIZE_EDGES = (0, 1, 2, 4, 8, 16, 32, 64, 100)


def refuse_other_page(path: Path) -> None:
    refuse_to_replace([path], "--report")


def write_report(found: Survey, path: Path, augmented: Sequence[tuple[str, Image]] = ()) -> None:
    """`augmented` holds a config's training images, each with its caption."""
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    pages.filters["without_folders"] = partial(without_folders, keeping=found.path)
    classes = found.all_classes
    page = pages.get_template("data_report.html").render(
        mark=MARK,
        found=found,
        counts=found.counts(),
        most_problems=_PROBLEMS_SHOWN,
        edges=_SIZE_EDGES,
        sizes={name: _size_counts(split) for name, split in found.splits.items()},
        augmented=[_figure(*each) for each in augmented],
        pictures={name: _pictures(split, classes) for name, split in found.splits.items()},
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"--report {path} cannot be written: {error.strerror}.") from error


def _size_counts(split: Split) -> list[int]:
    boxes, image = split.examples.objects.boxes, split.examples.objects.image
    sides = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(axis=1))
    fractions = 100 * sides / split.examples.sizes.max(axis=1)[image]
    return np.histogram(fractions.clip(max=100), _SIZE_EDGES)[0].tolist()


def _pictures(split: Split, classes: list[str]) -> list[dict[str, Any]]:
    """An image of each class, the rarest first, and then some spread over the split."""
    objects, count = split.examples.objects, len(split.examples)
    labels, first = np.unique(objects.labels, return_index=True)
    by_class = objects.image[first[np.argsort(split.class_counts[labels])]][: _PICTURES // 2]
    spread = np.linspace(0, count - 1, min(count, _PICTURES)).round().astype(int)
    label_of = {name: label for label, name in enumerate(classes)}
    shared_label = np.array([label_of[name] for name in split.classes], int)
    pictures = []
    for index in list(dict.fromkeys([*by_class.tolist(), *spread.tolist()]))[:_PICTURES]:
        example = thinned(split.examples[index], _MOST_DRAWN, seed=0)
        try:
            image, outlines = load_picture(example), example.outlines()
        except DataError:
            continue  # it is among the problems
        masks = [to_rle(each, example.size) if each else {} for each in outlines]
        scores = np.ones(len(example.labels))
        ground_truth = Prediction(
            example.boxes,
            scores,
            shared_label[example.labels],
            masks * any(masks),
            example.keypoints,
        )
        name = example.place[1] or Path(example.name).name
        pictures.append(
            _figure(
                name,
                draw(image, ground_truth, classes, show_scores=False, edges=split.skeleton.edges),
            )
        )
    return pictures


def _figure(caption: str, picture: Image) -> dict[str, Any]:
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=80)
    return {"name": caption, "jpeg": base64.b64encode(encoded.getvalue()).decode()}
