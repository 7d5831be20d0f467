"""Finds label files, one for each image, however their folders are named and nested."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PureWindowsPath

from hvd_detect.data.discovery import split_lists
from hvd_detect.data.discovery.image_files import (
    IMAGE_FOLDER,
    IMAGE_SUFFIXES,
    folded,
    folders_in,
    image_stem,
    suffix_of,
)
from hvd_detect.data.discovery.pairing import ImageIndex, nearness
from hvd_detect.data.discovery.sources import SPLITS, split_of_path
from hvd_detect.data.discovery.split_lists import Lists
from hvd_detect.data.discovery.tree import Tree
from hvd_detect.data.files.text_files import start_of
from hvd_detect.data.formats.darknet import DARKNET
from hvd_detect.data.formats.dota import DOTA
from hvd_detect.data.formats.kitti import KITTI
from hvd_detect.data.formats.label_files import Format, LabelFiles
from hvd_detect.data.formats.labelme import LABELME
from hvd_detect.data.formats.open_images import DOWNLOADED
from hvd_detect.data.formats.supervisely import SUPERVISELY
from hvd_detect.data.formats.visdrone import VISDRONE
from hvd_detect.data.formats.voc import VOC
from hvd_detect.data.problems import Problem

# Where a folder has labels in several, the first is read.
FORMATS = (VOC, LABELME, SUPERVISELY, KITTI, VISDRONE, DOTA, DOWNLOADED, DARKNET)
_VOTES = 3
# An image's label file and the image; either may be lacking.
_Pair = tuple[Path | None, Path | None]


class LooseLayout:
    def __init__(self, tree: Tree, formats: Sequence[Format]) -> None:
        self._root, self._folders = tree.root, list(tree.names)
        suffixes = {each.suffix for each in formats}
        has_labels = bool(tree.folders_with(suffixes))
        self._images = list(tree.files(IMAGE_SUFFIXES)) if has_labels else []
        if has_labels and not self._images:
            self._add_images_beside()
        self._index = ImageIndex(self._root, self._images)
        by_format = self._sort_labels(tree, suffixes)
        # A few stray files of another format do not count.
        most = max((len(by_format[each]) for each in formats), default=0)
        self.format = next((each for each in formats if 2 * len(by_format[each]) > most), None)
        self.labels = (
            sorted(by_format[self.format] + by_format[self.format.suffix]) if self.format else []
        )

    def splits(self, lists: Lists | None = None) -> dict[str, LabelFiles]:
        """By the `lists`, or those that lie there, or else by the folders' names."""
        pairs, problems = self._pairs(), defaultdict[str, list[Problem]](list)
        lists = lists or self._lists()
        parts = self._by_lists(pairs, lists, problems) if lists else {}
        listed = {pair for part in parts.values() for pair in part}
        parts = self._by_folders([pair for pair in pairs if pair not in listed]) | parts
        if self.format is not DARKNET:
            # KITTI lists a test split, whose labels it keeps to itself.
            parts = {x: part for x, part in parts.items() if problems[x] or any(y for y, _ in part)}
        made_from = [*self._folders, *(file for files in lists.values() for file in files)]
        return {
            split: LabelFiles(
                f"{self._root} ({split})" if len(parts) > 1 else str(self._root),
                self._root,
                [label for label, _ in parts[split] if label],
                self._index.image_for,
                made_from,
                problems[split],
                [image for label, image in parts[split] if image and not label],
            )
            for split in SPLITS
            if split in parts
        }

    def _sort_labels(self, tree: Tree, suffixes: set[str]) -> dict[Format | str, list[Path]]:
        """The label files of each format. A folder's that are all empty go by their suffix."""
        by_format: dict[Format | str, list[Path]] = defaultdict(list)
        for suffix, folder in ((x, y) for x in suffixes for y in tree.folders_with({x})):
            # YOLO's own tools write their predictions there, in the form of labels.
            if "runs" in folder.relative_to(tree.root).parts:
                continue
            files = [folder / x for x in tree.names[folder] if suffix_of(x) == suffix]
            labels = [x for x in files if self._index.has(image_stem(x))]
            # Other text files list classes or splits. XML and JSON may name their image inside.
            if not (format := _format_of(labels if suffix == ".txt" else labels or files, suffix)):
                continue
            strays = sorted(set(files) - set(labels)) if suffix != ".txt" else []
            labels += [x for x in strays if _format_of([x], suffix) == format]
            if labels:
                by_format[format] += labels
                self._index.settle(labels)
        return by_format

    def _add_images_beside(self) -> None:
        """For one who names the folder of the labels."""
        beside = [x for x in folders_in(self._root.parent) if IMAGE_FOLDER.fullmatch(x.name)]
        for tree in map(Tree, beside):
            self._images += tree.files(IMAGE_SUFFIXES)
            self._folders += tree.names

    def _pairs(self) -> list[_Pair]:
        """Of two label files for an image, the nearer is taken. The other is left out."""
        claims: dict[Path, list[Path]] = defaultdict(list)
        pairs: list[_Pair] = []
        for label in self.labels:
            if images := self._index.nearest(label):
                claims[images[0]].append(label)
            elif label.suffix.lower() != ".txt":
                pairs.append((label, None))
        for image, labels in claims.items():
            best = max(nearness(x.parent, image.parent) for x in labels)
            nearest = [x for x in labels if nearness(x.parent, image.parent) == best]
            # Two that differ in the image's suffix, or in their case, belong to two images.
            pairs += [(x, image) for x in nearest if x.parent == nearest[0].parent]
        # Splits may link to one folder of images.
        folders = {folder: folder.resolve() for folder in {image.parent for image in claims}}
        taken = {(folders[image.parent], folded(image.stem)) for image in claims}
        others = (x for x in self._images if x.parent in folders)
        pairs += [(None, x) for x in others if (folders[x.parent], folded(x.stem)) not in taken]
        return sorted(pairs, key=lambda pair: str(pair[0] or pair[1]))

    def _lists(self) -> Lists:
        """The nearest, from the folder that holds all labels up to the root."""
        home = Path(os.path.commonpath({label.parent for label in self.labels}))
        for folder in (x for x in (home, *home.parents) if x.is_relative_to(self._root)):
            sets = folder / "ImageSets"
            for place in (folder, folder / "data", sets, sets / "Main"):
                lists = split_lists.darknet_lists(place) or split_lists.lists_in(place)
                # The label file of train.jpg is no list.
                if lists and not any(self._index.has(x[0].stem) for x in lists.values()):
                    return lists
            if lists := split_lists.lists_by_class(sets / "Main"):
                return lists
        return {}

    def _by_lists(
        self, pairs: list[_Pair], lists: Lists, problems: dict[str, list[Problem]]
    ) -> dict[str, list[_Pair]]:
        paired, by_stem = {image for _, image in pairs}, defaultdict[str, list[_Pair]](list)
        for pair in (*pairs, *((None, x) for x in self._images if x not in paired)):
            by_stem[folded(image_stem(_any_of(pair)))].append(pair)

        def fit(split: str, written: PureWindowsPath, pair: _Pair) -> tuple[int, bool, bool]:
            folder = _any_of(pair).parent
            alike = os.path.commonprefix([folder.parts[::-1], written.parent.parts[::-1]])  # noqa: RUF071
            is_test = split == split_of_path(folder, self._root) == "test"
            return len(alike), is_test, bool(pair[0])

        parts: dict[str, list[_Pair]] = {split: [] for split in lists}
        for split, files in lists.items():
            without = split_lists.overlapping(lists, split)
            for file, line, name in split_lists.listed_names(files, without):
                written = PureWindowsPath(name)
                if found := by_stem.get(folded(written.name)) or by_stem.get(folded(written.stem)):
                    parts[split].append(max(found, key=partial(fit, split, written)))
                else:
                    text = f"{name} is missing. Add it, or remove the line."
                    problems[split].append(Problem("error", str(file), f"line {line}", text))
        return parts

    def _by_folders(self, pairs: list[_Pair]) -> dict[str, list[_Pair]]:
        parts: dict[str, list[_Pair]] = defaultdict(list)
        for pair in pairs:
            splits = (split_of_path(x.parent, self._root) for x in pair if x)
            parts[next(filter(None, splits), "")].append(pair)
        # Beside no other split, "train" may be one class of many.
        if "" in parts and ("train" not in parts or len(parts) == 2):
            parts["train"] += parts[""]
        return {split: part for split, part in parts.items() if split}


def _format_of(files: Sequence[Path], suffix: str) -> Format | str | None:
    """The format of most of the first few. Files that are all empty give their suffix."""
    votes: list[Format | None] = []
    for file in files:
        if (start := start_of(file)).strip():
            fitting = (x for x in FORMATS if x.suffix == suffix and x.recognises(file, start))
            votes.append(next(fitting, None))
        if len(votes) == _VOTES:
            break
    if not votes:
        return suffix if suffix == ".txt" else None
    return next((format for format, _ in Counter(filter(None, votes)).most_common(1)), None)


def _any_of(pair: _Pair) -> Path:
    return next(filter(None, reversed(pair)))
