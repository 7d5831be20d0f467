"""Finds the class name that another is a slip for, in a time that does not grow with the list."""

from collections import defaultdict
from collections.abc import Iterable

from hvd_detect.errors import suggestion

_LETTERS_COMPARED = 64
_MOST_CANDIDATES = 20


class NearNames:
    """Two names are near if they are the same with at most one letter taken from each."""

    def __init__(self, names: Iterable[str]) -> None:
        """Of very many near names, the earlier ones are offered."""
        self._by_shortening: dict[str, list[str]] = defaultdict(list)
        for name in names:
            for shortening in _shortenings(name):
                if len(known := self._by_shortening[shortening]) < _MOST_CANDIDATES:
                    known.append(name)

    def near(self, name: str) -> list[str]:
        found = (x for each in _shortenings(name) for x in self._by_shortening.get(each, ()))
        return sorted(set(found) - {name})


def did_you_mean(name: str, candidates: list[str], closeness: float = 0.6) -> str:
    if not candidates:
        return ""
    return suggestion(name[:_LETTERS_COMPARED], candidates[:_MOST_CANDIDATES], closeness)


def _shortenings(name: str) -> set[str]:
    name = name[:_LETTERS_COMPARED].lower()
    return {name, *(name[:n] + name[n + 1 :] for n in range(len(name)))}
