"""Reads a folder for each class. An image is one object that covers it."""

from pathlib import Path

from hvd_detect.data.discovery.image_files import IMAGE_SUFFIXES, files_in, folders_in
from hvd_detect.data.discovery.sources import SPLITS, split_named
from hvd_detect.data.discovery.tree import Tree
from hvd_detect.data.example import Split
from hvd_detect.data.formats.builder import SplitBuilder
from hvd_detect.data.formats.reading import ReadOptions
from hvd_detect.data.problems import Problem

# Of a detection set that has lost its annotations.
_NOT_CLASSES = {"images", "jpegimages"}
_MANY = 8


def class_folders(folder: Path) -> list[Path]:
    """None at all, if their names show that they are something else."""
    found = [x for x in folders_in(folder) if x.name != "__MACOSX" and _has_images(x)]
    names = {split_named(x.name * x.name.isalpha()) or x.name.lower() for x in found}
    # Within a split, or among many classes, a train is a vehicle.
    holds_splits = "train" in names and not split_named(folder.name) and len(names) < _MANY
    return [] if holds_splits or names & _NOT_CLASSES or names <= {*SPLITS} else found


def read_class_folders(folder: Path, reading: ReadOptions) -> Split:
    builder, labels = SplitBuilder(folder, reading.exif), dict[str, int]()
    # A folder that is empty now may become a class.
    builder.made_from += [folder, *Tree(folder).names]
    for file in files_in(folder, IMAGE_SUFFIXES):
        text = "is in no class's folder, and is left out."
        builder.problems.append(
            Problem("warning", str(file), "", text, "image in no class left out")
        )
    for class_folder in class_folders(folder.absolute()):
        label = labels.setdefault(class_folder.name, len(labels))
        files = list(Tree(class_folder).files(IMAGE_SUFFIXES))
        builder.made_from += files
        for image in builder.add_unannotated(
            {str(x.relative_to(class_folder.parent)): x for x in files}
        ):
            builder.add_class(image, label)
    return builder.finish_by_name(labels, lambda *_: (str(folder), ""))


def _has_images(folder: Path) -> bool:
    if folder.parent.resolve().is_relative_to(folder.resolve()):
        return False  # a link that leads back
    return bool(files_in(folder, IMAGE_SUFFIXES) or Tree(folder).folders_with(IMAGE_SUFFIXES))
