"""95% intervals of scores, and of the difference between two models, by a bootstrap over images."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hvd_detect.data.example import Split
from hvd_detect.data.file_keys import file_keys

# Takes how often each resample holds each image, [resamples, images], and returns each headline
# score of each resample, [resamples]. A score is NaN where a resample has no object.
Rescorer = Callable[[np.ndarray], dict[str, np.ndarray]]

# The share of draws that an interval may miss on each side.
_TAIL = 0.025
# A large split gets fewer resamples, since each costs more and its interval is narrow anyway.
_IMAGES_IN_ALL_RESAMPLES = 200_000
_FEWEST_RESAMPLES = 64
_MOST_RESAMPLES = 400
# AP is too high on few objects. In simulations, resamples show about a third of that bias.
_BIAS_FACTOR = 3
_ROUNDING = 1e-6


class Bootstrap:
    """Seeded resamples of a split's images. Twins are drawn together, and count as one image."""

    def __init__(self, split: Split) -> None:
        images = len(split.examples)
        groups = np.arange(images) if split.twin_groups is None else split.twin_groups
        # Groups are numbered by their first names, so that the order of the files does not matter.
        _, firsts, group_of_image = np.unique(
            groups[_order_by_name(split)], return_index=True, return_inverse=True
        )
        group_of_image = firsts.argsort().argsort()[group_of_image]
        self.groups = len(firsts)
        objects = split.examples.objects
        group_of_object = groups[objects.image[~objects.ignored]]
        self._distinct_objects = len(group_of_object) * self.groups / images
        self._groups_with_objects = len(np.unique(group_of_object))
        self._widening = _bessel_factor(split, groups)

        resamples = np.clip(_IMAGES_IN_ALL_RESAMPLES // images, _FEWEST_RESAMPLES, _MOST_RESAMPLES)
        # Each group is drawn equally often in all, so that few resamples show a small bias.
        drawn = np.random.default_rng(0).permutation(np.arange(self.groups).repeat(resamples))
        draws = [np.bincount(each, minlength=self.groups) for each in np.split(drawn, resamples)]
        # [1 + resamples, images by name]. The first row stands for the split itself.
        self._weights = np.ones((1 + resamples, images), np.float32)
        self._weights[1:] = np.array(draws)[:, group_of_image]

    def deviations(self, split: Split, rescore: Rescorer) -> dict[str, np.ndarray]:
        """Returns how far each resample's scores lie from the split's own: [resamples] each.

        `split` has the images of this bootstrap, in any order.
        """
        weights = np.empty_like(self._weights)
        weights[:, _order_by_name(split)] = self._weights
        deviations = {}
        for key, values in rescore(weights).items():
            if not np.isnan(values[0]):
                mean = np.nanmean(values[1:])
                deviations[key] = self._widening * (values[1:] - mean) + mean - values[0]
        return deviations

    def interval(self, score: float, deviations: np.ndarray) -> list[float]:
        """Returns the ends of a score's interval. deviations: [resamples]."""
        bias = _BIAS_FACTOR * max(float(np.nanmean(deviations)), 0.0)
        margin = _margin(deviations, self.groups)
        # Resamples cannot show what the split lacks: images on which the model fails altogether,
        # as on a dark one, or objects that it finds.
        unseen_loss = _unseen_share(self._groups_with_objects) * score
        unseen_gain = _unseen_share(self._distinct_objects) * (1 - score)
        low = score - max(bias + margin, unseen_loss)
        high = score + max(margin, unseen_gain)
        return [max(low, 0.0), min(high, 1.0)]


def intervals(split: Split, scores: Mapping[str, Any], rescore: Rescorer) -> dict[str, list[float]]:
    """Returns `[low, high]` for each headline score. A single image has none."""
    if len(split.examples) < 2:
        return {}
    bootstrap = Bootstrap(split)
    return {
        key: bootstrap.interval(scores[key], deviations)
        for key, deviations in bootstrap.deviations(split, rescore).items()
    }


def judge_difference(difference: float, deviations: np.ndarray, groups: int) -> dict[str, Any]:
    """Gives the difference of two scores its interval, and says whether that excludes zero.

    deviations: [resamples], the one score's less the other's, from a bootstrap of so many groups.
    """
    margin = _margin(deviations, groups)
    return {
        "difference": difference,
        "interval": [max(difference - margin, -1.0), min(difference + margin, 1.0)],
        "is_clear": abs(difference) > margin + _ROUNDING,
    }


def mean_or_nan(totals: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Divides each resample's total by its count, or gives NaN for none. All are [resamples]."""
    return np.divide(totals, counts, out=np.full(len(totals), np.nan), where=counts > 0)


def _margin(deviations: np.ndarray, groups: int) -> float:
    """Returns half the width of an interval, which allows for a split of few groups."""
    from scipy.special import stdtrit  # here, so that no launch waits for SciPy

    if groups < 2:
        return math.inf
    freedom = min(groups, len(deviations)) - 1
    student_quantile = stdtrit(freedom, 1 - _TAIL)
    return float(student_quantile * np.nanstd(deviations, ddof=1))


def _unseen_share(draws: float) -> float:
    """Returns the largest share of a population that so many draws from it may all have missed."""
    return 1 - _TAIL ** (1 / max(draws, 1))


def _bessel_factor(split: Split, group_of_image: np.ndarray) -> float:
    """Returns the factor by which resamples vary less than new samples would.

    That is sqrt(n / (n - 1)) for n groups. A class's AP rests only on the groups that hold it.
    """
    objects = split.examples.objects
    is_counted = ~objects.ignored
    if not is_counted.any():
        return 1.0
    labels = np.zeros_like(objects.labels) if split.whole_images else objects.labels
    pairs = np.column_stack([labels, group_of_image[objects.image]])[is_counted]
    _, groups_of_class = np.unique(np.unique(pairs, axis=0)[:, 0], return_counts=True)
    counts = groups_of_class.clip(min=2)
    return math.sqrt(np.mean(counts / (counts - 1)))


def _order_by_name(split: Split) -> list[int]:
    names = file_keys(split.examples)
    return sorted(range(len(names)), key=names.__getitem__)
