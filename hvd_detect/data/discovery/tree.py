"""Lists a folder to any depth, once."""

import os
from collections import deque
from collections.abc import Collection, Iterator
from pathlib import Path

from hvd_detect.data.discovery.image_files import IMAGE_SUFFIXES, suffix_of
from hvd_detect.data.discovery.sources import split_of_path

# A folder with one of these is a run or a Python environment.
_NOT_DATA = {"metrics.jsonl", "pyvenv.cfg"}


class Tree:
    """The names of the files in each folder, in order and without hidden ones.

    A link is followed, unless it leads to a folder that is listed already or lies above.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.passed_over: list[tuple[Path, str]] = []  # folders, each with the reason
        found: dict[Path, list[str]] = {}
        seen: set[tuple[Path, str]] = set()
        waiting, top = deque([root]), Path(os.path.realpath(root))
        while waiting:
            real = Path(os.path.realpath(folder := waiting.popleft()))
            places = (top, Path(os.path.realpath(folder.parent))) if folder != root else ()
            # Each split may link to one folder of images.
            key = real, split_of_path(folder, root)
            if key in seen or any(place.is_relative_to(real) for place in places):
                self.passed_over.append((folder, f"is a link that leads back to {real}"))
                continue
            seen.add(key)
            try:
                with os.scandir(folder) as listing:
                    entries = [x for x in listing if not x.name.startswith((".", "__MACOSX"))]
            except OSError as error:
                self.passed_over.append((folder, f"cannot be listed: {error.strerror}"))
                continue
            if folder != root and _NOT_DATA.intersection(x.name for x in entries):
                continue
            found[folder] = []
            for entry in sorted(entries, key=lambda x: x.name):
                # Over a network, asking what each image's link leads to would take minutes.
                if suffix_of(entry.name) in IMAGE_SUFFIXES and entry.is_symlink():
                    found[folder].append(entry.name)
                elif entry.is_dir(follow_symlinks=False):
                    waiting.appendleft(folder / entry.name)
                elif entry.is_symlink() and os.path.isdir(entry):  # noqa: PTH112
                    waiting.append(folder / entry.name)
                else:
                    found[folder].append(entry.name)
        self.names = dict(sorted(found.items()))

    def files(self, suffixes: Collection[str]) -> Iterator[Path]:
        for folder, names in self.names.items():
            yield from (folder / name for name in names if suffix_of(name) in suffixes)

    def folders_with(self, suffixes: Collection[str]) -> list[Path]:
        listings = self.names.items()
        return [x for x, names in listings if any(suffix_of(name) in suffixes for name in names)]
