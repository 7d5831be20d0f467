"""The one stream of a run: position -> (example, seed), whatever the ranks and the batch."""

from functools import lru_cache

import numpy as np

_ORDER, _SEEDS = 0, 1


class Stream:
    """The order of examples. Each epoch is a shuffle, then sorted by bucket within fixed blocks."""

    def __init__(self, bucket_of: np.ndarray, seed: int) -> None:
        self._bucket_of, self._seed = bucket_of, seed
        # Long enough that few steps mix buckets, short enough that a small set stays shuffled.
        self._block = int(np.clip(len(bucket_of) // 8, 64, 4096))
        self._order = lru_cache(maxsize=4)(self._shuffle)

    def examples(self, start: int, count: int) -> np.ndarray:
        places = (divmod(start + offset, len(self._bucket_of)) for offset in range(count))
        return np.array([self._order(epoch)[place] for epoch, place in places], int)

    def seeds(self, start: int, count: int) -> np.ndarray:
        return (self._hash(_SEEDS, start, count) >> np.uint64(32)).astype(np.int64)

    def partners(self, start: int, count: int, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Each position's further example of that `number`, from 1, for a mosaic; and its seed."""
        bits = _scramble(self._hash(_SEEDS, start, count) + np.uint64(number))
        examples = bits % np.uint64(len(self._bucket_of))
        return examples.astype(int), (bits >> np.uint64(32)).astype(np.int64)

    def _shuffle(self, epoch: int) -> np.ndarray:
        count = len(self._bucket_of)
        order = np.argsort(self._hash(_ORDER, epoch * count, count), kind="stable")
        block = np.arange(count) // self._block
        # Wide to tall, then tall to wide: a step across two blocks still holds one bucket.
        direction = 1 - 2 * ((block + epoch * (block[-1] + 1)) % 2)
        return order[np.lexsort((self._bucket_of[order] * direction, block))]

    def _hash(self, purpose: int, start: int, count: int) -> np.ndarray:
        """SplitMix64. NumPy's generators may change between releases; a run's order may not."""
        key = _scramble(np.array([2 * self._seed + purpose + 1], np.uint64))
        positions = np.arange(start, start + count, dtype=np.uint64)
        return _scramble(key + positions * np.uint64(0x9E3779B97F4A7C15))


def _scramble(bits: np.ndarray) -> np.ndarray:
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
