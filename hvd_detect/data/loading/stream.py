"""The one stream of a run: position -> (example, seed), whatever the ranks and the batch."""

from functools import lru_cache

import numpy as np

from hvd_detect.data.example import Examples

_ORDER, _SEEDS = 0, 1


class Stream:
    """The order of examples. Each round is a shuffle, then sorted by bucket within fixed blocks."""

    def __init__(self, bucket_of: np.ndarray, seed: int, repeats: np.ndarray | None = None) -> None:
        """repeats: how often each example comes in a round, on average; from 1."""
        self._bucket_of, self._seed = bucket_of, seed
        self._extra_ends = np.cumsum(np.zeros(len(bucket_of)) if repeats is None else repeats - 1)
        self._extras = round(self._extra_ends[-1])
        self._length = len(bucket_of) + self._extras
        # Long enough that few steps mix buckets, short enough that a small set stays shuffled.
        self._block = int(np.clip(len(bucket_of) // 8, 64, 4096))
        self._order = lru_cache(maxsize=4)(self._shuffle)

    def examples(self, start: int, count: int) -> np.ndarray:
        places = (divmod(start + offset, self._length) for offset in range(count))
        return np.array([self._order(number)[place] for number, place in places], int)

    def seeds(self, start: int, count: int) -> np.ndarray:
        return (self._hash(_SEEDS, start, count) >> np.uint64(32)).astype(np.int64)

    def partners(self, start: int, count: int, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Each position's further example of that `number`, from 1, for a mosaic; and its seed."""
        bits = _scramble(self._hash(_SEEDS, start, count) + np.uint64(number))
        examples = bits % np.uint64(len(self._bucket_of))
        return examples.astype(int), (bits >> np.uint64(32)).astype(np.int64)

    def _shuffle(self, number: int) -> np.ndarray:
        count = self._length
        keys = self._hash(_ORDER, number * count, count)
        # Evenly spaced picks from a random start: each round is equally long, and none is biased.
        picks = (np.arange(self._extras) + int(keys[0]) % 2**32 / 2**32) / max(self._extras, 1)
        extras = np.searchsorted(self._extra_ends, picks * self._extra_ends[-1], side="right")
        members = np.concatenate([np.arange(len(self._bucket_of)), extras])
        order = members[np.argsort(keys, kind="stable")]
        block = np.arange(count) // self._block
        # Wide to tall, then tall to wide: a step across two blocks still holds one bucket.
        direction = 1 - 2 * ((block + number * (block[-1] + 1)) % 2)
        return order[np.lexsort((self._bucket_of[order] * direction, block))]

    def _hash(self, purpose: int, start: int, count: int) -> np.ndarray:
        """SplitMix64. NumPy's generators may change between releases; a run's order may not."""
        key = _scramble(np.array([2 * self._seed + purpose + 1], np.uint64))
        positions = np.arange(start, start + count, dtype=np.uint64)
        return _scramble(key + positions * np.uint64(0x9E3779B97F4A7C15))


def repeat_factors(examples: Examples, threshold: float) -> np.ndarray:
    """How often each image comes, as in LVIS (Gupta et al., 2019): by its rarest class.

    A class that is in the fraction f of the images has the factor sqrt(threshold / f), at least 1.
    """
    (images, labels), factors = classes_of_images(examples), np.ones(len(examples))
    frequencies = np.bincount(labels)[labels] / len(examples)
    np.maximum.at(factors, images, np.sqrt(threshold / frequencies))
    return factors


def classes_of_images(examples: Examples) -> np.ndarray:
    """[2, pairs]: each image's index with each label that it has objects of."""
    objects = examples.objects
    return np.unique(np.stack([objects.image, objects.labels])[:, ~objects.ignored], axis=1)


def _scramble(bits: np.ndarray) -> np.ndarray:
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
