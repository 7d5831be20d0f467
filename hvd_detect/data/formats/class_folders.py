"""Finds and reads a folder for each class. An image is one object that covers it."""

from pathlib import Path

from hvd_detect.data.discovery.image_files import IMAGE_SUFFIXES, files_in, folders_in
from hvd_detect.data.discovery.sources import (
    SPLITS,
    Source,
    Sources,
    by_folders,
    split_named,
    undivided,
)
from hvd_detect.data.discovery.tree import Tree
from hvd_detect.data.example import Split
from hvd_detect.data.formats.builder import SplitBuilder
from hvd_detect.data.formats.contract import Format, WithoutLabels
from hvd_detect.data.formats.reading import ReadOptions

# Such a folder belongs to a detection set that has lost its annotations.
_NOT_CLASSES = {"images", "jpegimages"}
_MANY_CLASSES = 8


def _find(root: Path, reading: ReadOptions, fewest_to_train: int) -> Sources:
    def with_classes(folder: Path, fewest: int) -> list[Source]:
        if len(_class_folders(folder)) < fewest:
            return []
        return [CLASS_FOLDERS.source(folder, folder, reading)]

    def in_split_folder(folder: Path) -> list[Source]:
        is_for_training = split_named(folder.name) == "train"
        return with_classes(folder, fewest=fewest_to_train if is_for_training else 1)

    return by_folders(root, [in_split_folder]) or undivided(with_classes(root, fewest=2))


def _class_folders(folder: Path) -> list[Path]:
    """Returns the subfolders with images, or none if their names show that they are no classes."""
    found = [each for each in folders_in(folder) if each.name != "__MACOSX" and _has_images(each)]
    names = {_plain_name(each) for each in found}
    if names & _NOT_CLASSES or names <= set(SPLITS):
        return []
    # Within a split, or among many classes, a train is a vehicle.
    if "train" in names and not split_named(folder.name) and len(names) < _MANY_CLASSES:
        return []
    return found


def _plain_name(folder: Path) -> str:
    """Returns the name in lower case, or a split's usual name if it is one word for a split."""
    if folder.name.isalpha() and (split := split_named(folder.name)):
        return split
    return folder.name.lower()


def _has_images(folder: Path) -> bool:
    if folder.parent.resolve().is_relative_to(folder.resolve()):
        return False  # a link that leads back
    return bool(files_in(folder, IMAGE_SUFFIXES) or Tree(folder).folders_with(IMAGE_SUFFIXES))


def _read(folder: Path, reading: ReadOptions) -> Split:
    builder = SplitBuilder(folder, reading.exif)
    # A folder that is empty now may become a class.
    builder.made_from += [folder, *Tree(folder).names]
    for file in files_in(folder, IMAGE_SUFFIXES):
        text = "is in no class's folder, and is left out."
        builder.warn(file, "", text, kind="image in no class left out")
    label_of_name: dict[str, int] = {}
    for label, class_folder in enumerate(_class_folders(folder.absolute())):
        label_of_name[class_folder.name] = label
        files = list(Tree(class_folder).files(IMAGE_SUFFIXES))
        builder.made_from += files
        files_by_id = {str(file.relative_to(class_folder.parent)): file for file in files}
        for image in builder.add_unannotated(files_by_id):
            builder.add_class(image, label)
    return builder.finish_by_name(label_of_name, lambda *_: (str(folder), ""))


CLASS_FOLDERS = Format("folders", WithoutLabels(_find), _read, gives_sizes=False)
