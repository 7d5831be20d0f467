"""Counts the images that fail in mid-run, and stops the run when they are too many."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from hvd_detect.errors import InputError


def most_allowed(images: int, fraction: float) -> float:
    """How many of so many images may fail. They may never all fail."""
    allowed = fraction * images
    if fraction > 0:
        # In a small set, a single image exceeds any fraction.
        allowed = max(allowed, 1)
    return min(allowed, images - 1)


class _Failure(NamedTuple):
    position: int  # in the stream
    fault: str


class Unreadable:
    """Counts the failures among the latest `window` images read."""

    def __init__(self, window: int, most_fraction: float) -> None:
        self._window = window
        self._most_fraction = most_fraction
        self._recent: deque[_Failure] = deque()
        self._known: set[str] = set()

    def add(self, faults: Iterable[str], position: int) -> list[str]:
        """Counts faults, and returns those not seen before. A fault names its image."""
        faults = list(dict.fromkeys(faults))
        self._recent.extend(_Failure(position, fault) for fault in faults)
        while self._recent and self._recent[0].position <= position - self._window:
            self._recent.popleft()
        new = [fault for fault in faults if fault not in self._known]
        self._known.update(new)
        return new

    def stop_if_too_many(self) -> None:
        count = len({failure.fault for failure in self._recent})
        if count > most_allowed(self._window, self._most_fraction):
            raise InputError(
                f"{count} of the last {self._window} images could not be read, which is more than "
                f"data.max_unreadable={self._most_fraction:g} allows. The latest:\n"
                f"  {self._recent[-1].fault}\n"
                "Mend them or their storage, then run the same command."
            )
