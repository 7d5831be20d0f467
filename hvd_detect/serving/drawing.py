"""Draws detections on their image."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from pycocotools import mask as coco_mask

from hvd_detect.data.example import Split
from hvd_detect.data.images import load_picture
from hvd_detect.evaluation.predictions import Prediction

_LONGER_SIDE = 768
_SAMPLES = 8
_LEAST_SCORE = 0.4
_MASK_OPACITY = 0.4


def sample_pictures(split: Split, predictions: Sequence[Prediction]) -> list[Image.Image]:
    """The same few images each time, spread over the split."""
    count = len(split.examples)
    indices = np.linspace(0, count - 1, min(count, _SAMPLES)).round().astype(int)
    return [draw(load_picture(split.examples[i]), predictions[i], split.classes) for i in indices]


def draw(
    image: Image.Image, prediction: Prediction, classes: Sequence[str], show_scores: bool = True
) -> Image.Image:
    scale = _LONGER_SIDE / max(image.size)
    picture = image.resize(
        (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    )
    # The best are drawn last, on top.
    shown = [i for i in np.argsort(prediction.scores) if prediction.scores[i] >= _LEAST_SCORE]
    for index in shown:
        if prediction.masks and prediction.masks[index]:
            _draw_mask(picture, prediction.masks[index], _colour(prediction.labels[index]))
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(12)
    for index in shown:
        label, box = prediction.labels[index], (prediction.boxes[index] * scale).tolist()
        pen.rectangle(box, outline=_colour(label), width=1 if prediction.masks else 2)
        text = classes[label][:80] + f" {prediction.scores[index]:.2f}" * show_scores
        _, _, width, height = font.getbbox(text)
        # In a crowd, names wider than their boxes would hide the picture.
        if len(shown) <= 20 or width <= box[2] - box[0]:
            x, y = max(min(box[0], picture.width - width - 4), 0), max(box[1] - height - 2, 0)
            pen.rectangle((x, y, x + width + 4, y + height + 2), fill=_colour(label))
            pen.text((x + 2, y), text, fill="black", font=font)
    return picture


def _draw_mask(picture: Image.Image, rle: dict[str, object], colour: tuple[int, ...]) -> None:
    mask = Image.fromarray(coco_mask.decode(rle) * 255).resize(picture.size, Image.Resampling.BOX)
    picture.paste(colour, mask=mask.point(lambda value: round(value * _MASK_OPACITY)))
    picture.paste(colour, mask=mask.filter(ImageFilter.FIND_EDGES))


def _colour(label: int) -> tuple[int, ...]:
    # Steps of the golden ratio keep neighbouring classes far apart in hue.
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.65, 1))
