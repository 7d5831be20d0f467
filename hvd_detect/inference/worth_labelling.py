"""Chooses the images most worth labelling: the model is unsure of them, and they are not alike."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from hvd_detect.inference.prediction import Prediction

# Detections below this score are left out, since every image has many.
_LEAST_SCORE = 0.1
_COLOUR_CELLS = 4  # along each side of an image
_TINY = 1e-9


def colours_of(pixels: np.ndarray) -> np.ndarray:
    """The mean colours of an image's parts: uint8 [height, width, 3] -> [values]."""
    cells = Image.fromarray(pixels).resize((_COLOUR_CELLS, _COLOUR_CELLS), Image.Resampling.BOX)
    return np.asarray(cells).ravel()


def choose(found: Sequence[Prediction], colours: np.ndarray, classes: int, count: int) -> list[int]:
    """The indices of up to `count` images, the most worthwhile first. colours: [images, values].

    An image's worth is the doubt about it, times its distance from the nearest one chosen.
    """
    plausible = [each.where(each.scores >= _LEAST_SCORE) for each in found]
    doubt = _doubt(plausible, classes)
    # The expected number of each class's objects: [images, classes].
    objects = np.array([np.bincount(each.labels, each.scores, classes) for each in plausible])
    looks = np.hstack([_with_unit_spread(np.sqrt(objects)), _with_unit_spread(colours)])

    chosen = [int(doubt.argmax())]
    distances = np.full(len(found), np.inf)
    while len(chosen) < min(count, len(found)):
        distances = np.minimum(distances, np.linalg.norm(looks - looks[chosen[-1]], axis=1))
        worth = doubt * distances
        worth[chosen] = -1
        chosen.append(int(worth.argmax()))
    return chosen


def _doubt(found: Sequence[Prediction], classes: int) -> np.ndarray:
    """How unsure the model is of each image: [images]. Classes weigh alike, as in the score."""
    entropies = np.array(
        [np.bincount(each.labels, _entropy(each.scores), classes) for each in found]
    )
    shares = entropies / (entropies.sum(axis=0) + _TINY)
    # Images without detections are then still chosen by their distance.
    return np.sqrt(shares).sum(axis=1) + _TINY


def _entropy(scores: np.ndarray) -> np.ndarray:
    """How unsure the model is of each detection. This is largest at a score of a half."""
    chances = np.clip(scores.astype(float), _TINY, 1 - _TINY)
    return -chances * np.log(chances) - (1 - chances) * np.log(1 - chances)


def _with_unit_spread(vectors: np.ndarray) -> np.ndarray:
    """Scales vectors, [images, values], so that objects and colours weigh alike in a distance."""
    return vectors / (np.linalg.norm(vectors.std(axis=0)) + _TINY)
