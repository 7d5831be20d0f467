"""Finds the image of a label file, in folders of any names."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from hvd_detect.data.discovery.image_files import IMAGE_FOLDER, folded, image_stem
from hvd_detect.data.discovery.sources import split_of_path
from hvd_detect.data.problems import DataError

_SAMPLED_LABELS = 20


class Nearness(NamedTuple):
    """How near a folder of images is to a folder of labels. An earlier field counts for more."""

    shared_folders: int
    shared_words: int  # in the rest of the two paths
    is_named_for_images: bool

    @property
    def by_path(self) -> tuple[int, int]:
        return self.shared_folders, self.shared_words


@lru_cache(2**16)
def nearness(labels: Path, images: Path) -> Nearness:
    """By this measure, `labels/day2` is nearest to `images/day2`, and `label_2` to `image_2`."""
    shared = len(os.path.commonprefix([labels.parts, images.parts]))  # noqa: RUF071
    shared_words = _words(labels.parts[shared:]) & _words(images.parts[shared:])
    is_named_for_images = any(map(IMAGE_FOLDER.fullmatch, images.parts[shared:]))
    return Nearness(shared, len(shared_words), is_named_for_images)


def _words(names: Sequence[str]) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", "/".join(names).lower()))


class ImageIndex:
    """The images under a dataset's root, by their stems and their folders."""

    def __init__(self, root: Path, images: Iterable[Path]) -> None:
        self._root = root
        self._by_stem: dict[str, dict[Path, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for image in images:
            self._by_stem[folded(image.stem)][image.parent].append(image)
        # For each folder of labels, the folders of images that it belongs to.
        self._paired_folders: dict[Path, list[Path]] = {}

    def has(self, stem: str) -> bool:
        return folded(stem) in self._by_stem

    def pair_folder(self, labels: Sequence[Path]) -> None:
        """Decides which folders of images the label files of one folder belong to.

        Frames of many videos share their names, so one that is missing must not be found elsewhere.
        """
        home = labels[0].parent
        with_their_images: set[Path] = set()
        for label in labels[:: 1 + len(labels) // _SAMPLED_LABELS]:
            with_their_images.update(self._by_stem.get(folded(image_stem(label)), ()))
        folders = self._of_same_split(home, with_their_images)
        self._paired_folders[home] = _all_best(folders, lambda each: nearness(home, each).by_path)

    def nearest(self, label: Path, stem: str | None = None) -> list[Path]:
        """Returns the images of the label's name, or of that `stem`, that lie nearest to it."""
        home = label.parent
        images_by_folder = self._by_stem.get(folded(stem or image_stem(label)), {})
        if home in images_by_folder:
            return images_by_folder[home]
        paired = self._paired_folders.get(home, [])
        folders = [folder for folder in paired if folder in images_by_folder]
        if not folders:
            # Another folder will do, if it is as near as the paired ones.
            least = nearness(home, paired[0]).by_path if paired else (0, 0)
            others = self._of_same_split(home, images_by_folder)
            folders = [folder for folder in others if nearness(home, folder).by_path >= least]
        best = _all_best(folders, lambda folder: nearness(home, folder))
        return [image for folder in best for image in images_by_folder[folder]]

    def image_for(self, label: Path, written: str) -> Path | None:
        """Returns a label file's image. `written` is the image's name inside that file, if any.

        The label's own name comes first, since the written one goes stale when files are renamed.
        """
        named = PureWindowsPath(written)
        images = self.nearest(label)
        if not images and named.stem:
            images = [
                image
                for image in self.nearest(label, named.stem)
                if not (label.parent / f"{image.stem}{label.suffix}").exists()
            ]
        # Each of these tests narrows the choice, unless no image passes it.
        images = [image for image in images if image.name == named.name] or images
        images = [image for image in images if image.name == label.stem] or images
        images = [image for image in images if image.stem == label.stem] or images
        if len(images) > 1:
            text = f"could belong to {images[0]} or to {images[1]}. Move the other away."
            raise DataError(label, "", text)
        return images[0] if images else None

    def _of_same_split(self, home: Path, folders: Iterable[Path]) -> list[Path]:
        """Returns the folders, sorted, without those that name another split than `home` does."""
        split = split_of_path(home, self._root)
        if not split:
            return sorted(folders)
        return sorted(each for each in folders if split_of_path(each, self._root) in ("", split))


def _all_best(folders: list[Path], score: Callable[[Path], tuple[int, ...]]) -> list[Path]:
    best = max(map(score, folders), default=None)
    return [folder for folder in folders if score(folder) == best]
