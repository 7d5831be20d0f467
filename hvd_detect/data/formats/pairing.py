"""Finds the image of a label file, in folders of any names."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path, PureWindowsPath

from hvd_detect.data.formats.image_files import IMAGE_FOLDER, folded, image_stem
from hvd_detect.data.formats.sources import split_of_path
from hvd_detect.data.problems import DataError


class ImageIndex:
    def __init__(self, root: Path, images: Iterable[Path]) -> None:
        self._root = root
        self._by_stem: dict[str, dict[Path, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for image in images:
            self._by_stem[folded(image.stem)][image.parent].append(image)
        # Frames of many videos share their names, so a folder's choice is made once.
        self._chosen: dict[Path, Path] = {}

    def has(self, stem: str) -> bool:
        return folded(stem) in self._by_stem

    def nearest(self, label: Path, stem: str | None = None) -> list[Path]:
        """The images of the label's name, or of that `stem`, that lie nearest to it."""
        folders, home = self._by_stem.get(folded(stem or image_stem(label)), {}), label.parent
        if known := folders.get(home) or folders.get(self._chosen.get(home, home)):
            return known
        split = split_of_path(home, self._root)
        fitting = [x for x in folders if not split or split_of_path(x, self._root) in ("", split)]
        best = max((nearness(home, x) for x in fitting), default=None)
        nearest = [x for x in fitting if nearness(home, x) == best]
        if len(nearest) == 1:
            self._chosen.setdefault(home, nearest[0])
        return [image for folder in nearest for image in folders[folder]]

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


@lru_cache(2**16)
def nearness(labels: Path, images: Path) -> tuple[int, int, bool]:
    """Of two folders. So `labels/day2` is nearest to `images/day2`, and `label_2` to `image_2`."""
    shared = len(os.path.commonprefix([labels.parts, images.parts]))  # noqa: RUF071
    words = [
        set(re.findall(r"[a-z]+|\d+", "/".join(x.parts[shared:]).lower())) for x in (labels, images)
    ]
    is_for_images = any(map(IMAGE_FOLDER.fullmatch, images.parts[shared:]))
    return shared, len(words[0] & words[1]), is_for_images
