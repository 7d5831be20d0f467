"""The page that `check_data --report` writes: one file, with its pictures inside."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image

from hvd_detect.data.checks.shared_images import Twins
from hvd_detect.data.checks.survey import Survey
from hvd_detect.data.example import Example, Split
from hvd_detect.data.flips import why_not_flipped
from hvd_detect.data.images import load_picture
from hvd_detect.data.loading.crowded import limit_objects
from hvd_detect.data.outlines import to_rle
from hvd_detect.data.problems import DataError
from hvd_detect.errors import InputError
from hvd_detect.inference.drawing import draw
from hvd_detect.inference.prediction import Prediction
from hvd_detect.system.output_files import drafting, refuse_to_replace
from hvd_detect.system.pages import fill_template

_PICTURES_PER_SPLIT = 12
_PAIRS_SHOWN = 12  # for each two splits
_PAIR_SIDE = 320  # px, of each picture of a pair
_MOST_PROBLEMS_SHOWN = 1000
_MOST_OBJECTS_DRAWN = 1000  # on one picture
# The bins of the histogram of box sizes. A size is a percentage of the image's longer side, since
# that is what resizing keeps.
_SIZE_EDGES = (0, 1, 2, 4, 8, 16, 32, 64, 100)


def refuse_other_page(path: Path) -> None:
    """Raises if the report would replace a file that we did not write."""
    refuse_to_replace([path], "--report")


def write_report(found: Survey, path: Path, augmented: Sequence[tuple[str, Image]] = ()) -> None:
    """Writes the page. `augmented` holds a config's training images, each after its caption."""
    classes = found.all_classes
    train = None if found.errors else found.splits.get("train")
    page = fill_template(
        "diagnostics/data_report.html",
        shown_path=found.path,
        found=found,
        counts=found.counts(),
        is_trainable=bool(train),
        why_not_flipped=train and why_not_flipped(train),
        most_problems=_MOST_PROBLEMS_SHOWN,
        edges=_SIZE_EDGES,
        sizes={name: _size_counts(split) for name, split in found.splits.items()},
        twins=[(each, _pair_figures(each, found)) for each in found.twins if len(each.pairs)],
        augmented=[_figure(caption, picture) for caption, picture in augmented],
        pictures={name: _figures(split, classes) for name, split in found.splits.items()},
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with drafting(path) as draft:
            draft.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"--report {path} cannot be written: {error.strerror}.") from error


def _size_counts(split: Split) -> list[int]:
    """Counts the split's boxes in each bin of `_SIZE_EDGES`."""
    objects = split.examples.objects
    x0, y0, x1, y1 = objects.boxes.T
    box_sides = np.sqrt((x1 - x0) * (y1 - y0))
    image_sides = split.examples.sizes.max(axis=1)[objects.image]
    percentages = 100 * box_sides / image_sides
    counts, _ = np.histogram(percentages.clip(max=100), _SIZE_EDGES)
    return counts.tolist()


def _choose_images(split: Split) -> list[int]:
    """Returns the index of an image of each rare class, and then of some spread over the split."""
    objects = split.examples.objects
    labels, first_objects = np.unique(objects.labels, return_index=True)
    rarest_first = np.argsort(split.class_counts[labels])
    of_rare_classes = objects.image[first_objects[rarest_first]][: _PICTURES_PER_SPLIT // 2]

    count = len(split.examples)
    spread = np.linspace(0, count - 1, min(count, _PICTURES_PER_SPLIT)).round().astype(int)
    distinct = dict.fromkeys([*of_rare_classes.tolist(), *spread.tolist()])
    return list(distinct)[:_PICTURES_PER_SPLIT]


def _figures(split: Split, classes: list[str]) -> list[dict[str, Any]]:
    """Draws the ground truth on some of the split's images. `classes` are those of all splits."""
    label_of = {name: label for label, name in enumerate(classes)}
    shared_labels = np.array([label_of[name] for name in split.classes], int)
    figures = []
    for index in _choose_images(split):
        example = limit_objects(split.examples[index], _MOST_OBJECTS_DRAWN, seed=0)
        try:
            image = load_picture(example)
            outlines = example.outlines()
        except DataError:
            continue  # the page lists it among the problems
        masks = [to_rle(outline, example.size) if outline else {} for outline in outlines]
        ground_truth = Prediction(
            boxes=example.boxes,
            scores=np.ones(len(example.labels)),
            labels=shared_labels[example.labels],
            masks=masks if any(masks) else [],
            keypoints=example.keypoints,
        )
        picture = draw(image, ground_truth, classes, show_scores=False, edges=split.skeleton.edges)
        figures.append(_figure(_caption(example), picture))
    return figures


def _pair_figures(twins: Twins, found: Survey) -> list[dict[str, Any]]:
    """Returns some of the pairs, each with its two pictures."""
    splits = found.splits[twins.split], found.splits[twins.other]
    count = len(twins.pairs)
    shown = []
    for row in np.linspace(0, count - 1, min(count, _PAIRS_SHOWN)).round().astype(int):
        figures = []
        with suppress(DataError):  # the page lists it among the problems
            for split, index in zip(splits, twins.pairs[row].tolist(), strict=True):
                picture = load_picture(split.examples[index])
                picture.thumbnail((_PAIR_SIDE, _PAIR_SIDE))
                figures.append(_figure(_caption(split.examples[index]), picture))
            shown.append({"figures": figures, "is_copy": twins.is_copy[row]})
    return shown


def _caption(example: Example) -> str:
    _, place_in_file = example.place
    return place_in_file or Path(example.name).name


def _figure(caption: str, picture: Image) -> dict[str, Any]:
    """Returns a picture in the form that the template embeds."""
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=80)
    return {"name": caption, "jpeg": base64.b64encode(encoded.getvalue()).decode()}
