"""Finds the image of a label file, in folders of any names."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path, PureWindowsPath

from hvd_detect.data.discovery.image_files import IMAGE_FOLDER, folded, image_stem
from hvd_detect.data.discovery.sources import split_of_path
from hvd_detect.data.problems import DataError

_SAMPLED = 20


class ImageIndex:
    def __init__(self, root: Path, images: Iterable[Path]) -> None:
        self._root = root
        self._by_stem: dict[str, dict[Path, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for image in images:
            self._by_stem[folded(image.stem)][image.parent].append(image)
        self._homes: dict[Path, list[Path]] = {}

    def has(self, stem: str) -> bool:
        return folded(stem) in self._by_stem

    def settle(self, labels: Sequence[Path]) -> None:
        """Finds the folders that are nearest for the label files of one folder.

        Frames of many videos share their names, so one that is missing must not be found elsewhere.
        """
        home, some = labels[0].parent, labels[:: 1 + len(labels) // _SAMPLED]
        stems = (folded(image_stem(label)) for label in some)
        holding = {folder for stem in stems for folder in self._by_stem.get(stem, ())}
        self._homes[home] = _best(home, self._fitting(home, holding), keys=2)

    def nearest(self, label: Path, stem: str | None = None) -> list[Path]:
        """The images of the label's name, or of that `stem`, that lie nearest to it."""
        folders, home = self._by_stem.get(folded(stem or image_stem(label)), {}), label.parent
        if home in folders:
            return folders[home]
        settled = self._homes.get(home, [])
        if not (fitting := [x for x in settled if x in folders]):
            least = nearness(home, settled[0])[:2] if settled else (0, 0)
            fitting = [x for x in self._fitting(home, folders) if nearness(home, x)[:2] >= least]
        return [image for folder in _best(home, fitting, keys=3) for image in folders[folder]]

    def _fitting(self, home: Path, folders: Iterable[Path]) -> list[Path]:
        split = split_of_path(home, self._root)
        return sorted(
            x for x in folders if not split or split_of_path(x, self._root) in ("", split)
        )

    def image_for(self, label: Path, written: str) -> Path | None:
        """The label's own name comes first: the `written` one goes stale with a renaming."""
        named, found = PureWindowsPath(written), self.nearest(label)
        if not found and named.stem:
            others = self.nearest(label, named.stem)
            found = [x for x in others if not (label.parent / f"{x.stem}{label.suffix}").exists()]
        for exact in (named.name, label.stem):
            found = [x for x in found if x.name == exact] or found
        found = [x for x in found if x.stem == label.stem] or found
        if len(found) > 1:
            text = f"could belong to {found[0]} or to {found[1]}. Move the other away."
            raise DataError(label, "", text)
        return found[0] if found else None


def _best(home: Path, folders: list[Path], keys: int) -> list[Path]:
    """The nearest, by so many of the keys of `nearness`."""
    best = max((nearness(home, x)[:keys] for x in folders), default=None)
    return [x for x in folders if nearness(home, x)[:keys] == best]


@lru_cache(2**16)
def nearness(labels: Path, images: Path) -> tuple[int, int, bool]:
    """Of two folders. So `labels/day2` is nearest to `images/day2`, and `label_2` to `image_2`."""
    shared = len(os.path.commonprefix([labels.parts, images.parts]))  # noqa: RUF071
    words = [
        set(re.findall(r"[a-z]+|\d+", "/".join(x.parts[shared:]).lower())) for x in (labels, images)
    ]
    is_for_images = any(map(IMAGE_FOLDER.fullmatch, images.parts[shared:]))
    return shared, len(words[0] & words[1]), is_for_images
