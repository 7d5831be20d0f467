"""Draws detections on their image."""

import colorsys
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from pycocotools import mask as coco_mask

from hvd_detect.data.example import Split
from hvd_detect.data.images import load_picture
from hvd_detect.evaluation.predictions import Prediction

_LONGER_SIDE = 768
_LARGEST_SCALED = 1600  # on a larger picture, text and lines grow no further
_SAMPLES = 8
_MASK_OPACITY = 0.4
# Up to here, a model has only guessed where a keypoint is.
LEAST_KEYPOINT_SCORE = 0.11
_font = cache(ImageFont.load_default)


def sample_pictures(
    split: Split, predictions: Sequence[Prediction], threshold: float
) -> list[Image.Image]:
    """The same few images each time, spread over the split."""
    count = len(split.examples)
    indices = np.linspace(0, count - 1, min(count, _SAMPLES)).round().astype(int)
    drawer = (
        draw_classes
        if split.whole_images
        else partial(draw, least_score=threshold, edges=split.skeleton.edges)
    )
    return [drawer(load_picture(split.examples[i]), predictions[i], split.classes) for i in indices]


def draw_classes(image: Image.Image, prediction: Prediction, classes: Sequence[str]) -> Image.Image:
    """A classifier's best guesses, in the top left corner."""
    picture = _resized(image, _LONGER_SIDE)
    for row, (label, score) in enumerate(
        zip(prediction.labels[:3], prediction.scores, strict=False)
    ):
        _tag(picture, f"{classes[label][:80]} {score:.2f}", (0, 24 * row + 24), label, 18)
    return picture


def draw(
    image: Image.Image,
    prediction: Prediction,
    classes: Sequence[str],
    least_score: float = 0.0,
    largest_side: int = _LONGER_SIDE,
    show_scores: bool = True,
    edges: Sequence[int] | None = None,
) -> Image.Image:
    picture = _resized(image, min(max(*image.size, _LONGER_SIDE), largest_side))
    scale, text_size = (
        max(picture.size) / max(image.size),
        min(max(picture.size), _LARGEST_SCALED) // 60,
    )
    # The best are drawn last, on top.
    shown = [i for i in np.argsort(prediction.scores) if prediction.scores[i] >= least_score]
    for index in shown:
        if prediction.masks and prediction.masks[index]:
            _draw_mask(picture, prediction.masks[index], _colour(prediction.labels[index]))
    boxes, line = (prediction.boxes * scale).tolist(), text_size // (12 if prediction.masks else 6)
    for index in shown:
        colour = _colour(prediction.labels[index])
        ImageDraw.Draw(picture).rectangle(boxes[index], outline=colour, width=line)
    for index in shown if prediction.keypoints is not None else ():
        assert prediction.keypoints is not None
        points = prediction.keypoints[index] * [scale, scale, 1]
        _draw_keypoints(picture, points, edges or (), _colour(prediction.labels[index]), line)
    for index in shown:
        label, (x0, y0, x1, _) = prediction.labels[index], boxes[index]
        text = classes[label][:80] + (f" {prediction.scores[index]:.2f}" if show_scores else "")
        # In a crowd, names wider than their boxes would hide the picture.
        if len(shown) <= 20 or _font(text_size).getlength(text) <= x1 - x0:
            _tag(picture, text, (x0, y0), label, text_size)
    return picture


def _resized(image: Image.Image, longer_side: int) -> Image.Image:
    width, height = (max(1, round(side * longer_side / max(image.size))) for side in image.size)
    return image.resize((width, height))


def _tag(
    picture: Image.Image, text: str, corner: tuple[float, float], label: int, size: int
) -> None:
    """Text on the class's colour, above and to the right of `corner`."""
    pen, width, height = ImageDraw.Draw(picture), _font(size).getlength(text) + 4, size * 4 // 3
    x, y = max(min(corner[0], picture.width - width), 0), max(corner[1] - height, 0)
    pen.rectangle((x, y, x + width, y + height), fill=_colour(label))
    pen.text((x + 2, y), text, fill="black", font=_font(size))


def _draw_mask(picture: Image.Image, rle: dict[str, Any], colour: tuple[int, ...]) -> None:
    """Touches only the mask's surroundings, since a tiled image has thousands."""
    if not coco_mask.area(rle):
        return
    scale = np.tile(np.divide(picture.size, rle["size"][::-1]), 2)
    x, y, width, height = coco_mask.toBbox(rle)
    window = (np.array([x, y, x + width, y + height]) * scale + [-2, -2, 3, 3]).astype(int)
    left, top, right, bottom = window.clip(0, picture.size * 2).tolist()
    columns = ((np.arange(left, right) + 0.5) / scale[0]).astype(int)
    rows = ((np.arange(top, bottom) + 0.5) / scale[1]).astype(int)
    mask = Image.fromarray(coco_mask.decode(rle)[np.ix_(rows, columns)] * 255)
    picture.paste(colour, (left, top), mask.point(lambda value: round(value * _MASK_OPACITY)))
    picture.paste(colour, (left, top), mask.filter(ImageFilter.FIND_EDGES))


def _draw_keypoints(
    picture: Image.Image,
    points: np.ndarray,
    edges: Sequence[int],
    colour: tuple[int, ...],
    line: int,
) -> None:
    """Each keypoint has a colour of its own, so that left and right can be told apart."""
    pen, is_shown = ImageDraw.Draw(picture), points[:, 2] > LEAST_KEYPOINT_SCORE
    for pair in np.reshape(edges, (-1, 2)).astype(int):
        if is_shown[pair].all():
            pen.line(points[pair, :2].ravel().tolist(), colour, line)
    for number in np.flatnonzero(is_shown).tolist():
        pen.circle(points[number, :2].tolist(), 2 * line, _colour(number), "black")


def _colour(label: int) -> tuple[int, ...]:
    # Steps of the golden ratio keep neighbouring classes far apart in hue.
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.65, 1))
