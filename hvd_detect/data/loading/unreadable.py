"""Counts the images that fail in mid-run, and stops the run when they are too many."""

from collections import deque
from collections.abc import Iterable

from hvd_detect.errors import InputError


def most_allowed(images: int, fraction: float) -> float:
    """How many images may fail: at least one, which in a small set exceeds any fraction."""
    return min(max(fraction * images, fraction > 0), images - 1)


class Unreadable:
    """The failures among the latest `window` images read."""

    def __init__(self, window: int, most_fraction: float) -> None:
        self._window, self._most_fraction = window, most_fraction
        self._recent: deque[tuple[int, str]] = deque()
        self._known: set[str] = set()

    def add(self, faults: Iterable[str], position: int) -> list[str]:
        """Counts faults, and returns those not seen before. A fault names its image."""
        faults = list(dict.fromkeys(faults))
        self._recent.extend((position, fault) for fault in faults)
        while self._recent and self._recent[0][0] <= position - self._window:
            self._recent.popleft()
        new = [fault for fault in faults if fault not in self._known]
        self._known.update(new)
        return new

    def stop_if_too_many(self) -> None:
        count = len({fault for _, fault in self._recent})
        if count > most_allowed(self._window, self._most_fraction):
            raise InputError(
                f"{count} of the last {self._window} images could not be read, which is more than "
                f"data.max_unreadable={self._most_fraction:g} allows. The latest:\n"
                f"  {self._recent[-1][1]}\nMend them or their storage, then run the same command."
            )
