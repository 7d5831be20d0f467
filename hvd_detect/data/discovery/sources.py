"""Sources: annotations that have been found, and which split each one's name stands for."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from hvd_detect.data.example import Split
from hvd_detect.data.problems import Problem
from hvd_detect.errors import InputError

SPLITS = ("train", "val", "test")
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Source(NamedTuple):
    """A split that has been found, and not yet read."""

    format: str
    name: str
    read: Callable[[], Split]


Sources = dict[str, Source]
Finder = Callable[[Path], list[Source]]


def by_folders(folder: Path, finders: Sequence[Finder]) -> Sources:
    found = []
    for inner in sorted(folder.iterdir()):
        if (split_named(inner.stem) or split_hinted(inner.stem)) and inner.is_dir():
            sources = next(filter(None, (find(inner) for find in finders)), [])
            found += [(inner.stem, source) for source in sources]
    return by_words(found)


def by_files(sources: list[Source]) -> Sources:
    """The splits by their files' names. A lone file is all the data, whatever its name."""
    return by_names(sources) or undivided(sources) if len(sources) > 1 else undivided(sources)


def by_names(sources: list[Source]) -> Sources:
    return by_words([(Path(source.name).stem, source) for source in sources])


def by_words(named: list[tuple[str, Source]]) -> Sources:
    clear = [(split_named(name), source) for name, source in named if split_named(name)]
    taken = {"", *dict(clear)}
    hinted = [(split_hinted(name), source) for name, source in named if not split_named(name)]
    sources = _one_each(clear + [each for each in hinted if each[0] not in taken])
    unused = [source.name for _, source in named if source not in sources.values()]
    text = "is not used: its name does not say which split it is. Name it with --data or --val."
    for name in list(sources)[:1]:
        sources[name] = noting(sources[name], [Problem("warning", x, "", text) for x in unused])
    return sources


def noting(source: Source, problems: Sequence[Problem]) -> Source:
    return source._replace(read=lambda: source.read().noting(problems))


def undivided(sources: list[Source]) -> Sources:
    return _one_each([("train", source) for source in sources])


def _one_each(candidates: list[tuple[str, Source]]) -> Sources:
    sources: Sources = {}
    for split, source in candidates:
        if sources.setdefault(split, source) is not source:
            raise InputError(
                f"{sources[split].name} and {source.name} could both be the {split} split. "
                "Name the ones to use with --data and --val."
            )
    return {split: sources[split] for split in SPLITS if split in sources}


def split_word(name: str) -> str:
    """The word as it is written in the name, or nothing."""
    words = re.findall("[A-Za-z]+", name)
    return next((word for word in words if word.lower() in _SPLIT_OF_WORD), "")


def split_named(name: str) -> str:
    return _SPLIT_OF_WORD.get(split_word(name).lower(), "")


def split_hinted(name: str) -> str:
    """The split by words that count only where no name has one of the usual ones."""
    words = re.findall("[a-z]+", name.lower())
    return "train" if "trainval" in words else "val" if "eval" in words else ""


@lru_cache(2**12)
def split_of_path(folder: Path, root: Path) -> str:
    """The split that the topmost of its folders below `root` names, or nothing."""
    parts = folder.relative_to(root).parts if folder.is_relative_to(root) else ()
    return next(filter(None, (split_named(x) or split_hinted(x) for x in parts)), "")
