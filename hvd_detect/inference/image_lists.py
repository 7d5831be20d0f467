"""Finds the images and videos to predict on, among the files and folders that a user names."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from hvd_detect.data.discovery.image_files import IMAGE_SUFFIXES, UNDECODABLE
from hvd_detect.data.discovery.tree import Tree
from hvd_detect.data.example import Split
from hvd_detect.data.formats.builder import SplitBuilder
from hvd_detect.errors import InputError
from hvd_detect.inference.prediction_files import PICTURES, VIDEOS, is_in_drafts
from hvd_detect.inference.videos import VIDEO_SUFFIXES
from hvd_detect.system import console
from hvd_detect.system.output_files import is_marked


class Inputs(NamedTuple):
    images: Split  # with their paths as ids
    videos: list[Path]


def list_inputs(paths: Sequence[str], output: Path | None = None) -> Inputs:
    """Lists the images at those paths. A file that is no image is reported and left out.

    `predict` gives its `output`. Videos are then listed too, and what we wrote there is not.
    """
    files: dict[Path, None] = {}  # a set that keeps its order
    for given in paths:
        path = Path(given).expanduser()
        if not given or not path.exists():
            raise InputError(f'"{given}" does not exist. Give images, or folders of them.')
        if output and path.resolve().is_relative_to((output / PICTURES).resolve()):
            raise InputError(f"{path} would be overwritten by the pictures. Use another --output.")
        files |= dict.fromkeys(_files_within(path, output) if path.is_dir() else [path])
    videos = []
    images = {}
    for file in files:
        if output and file.suffix.lower() in VIDEO_SUFFIXES:
            videos.append(file)
        else:
            images[str(file)] = file.absolute()
    source = ", ".join(paths[:3])
    if len(paths) > 3:
        source += ", ..."
    builder = SplitBuilder(source)
    builder.add_unannotated(images)
    for problem in builder.problems:
        console.warn(skip_warning(str(problem)))
    if not (builder.sizes or videos):
        raise InputError(f"{builder.source} holds no image that can be read.")
    return Inputs(builder.finish((), {}, lambda *_: ("", "")), videos)


def _files_within(folder: Path, output: Path | None) -> Iterator[Path]:
    tree = Tree(folder)
    for inner, why in tree.passed_over:
        console.warn(f"{inner} {why}. It is skipped.")
    for file in tree.files(UNDECODABLE):
        console.warn(f"{file} is of a type that cannot be decoded. It is skipped.")
    suffixes = set(IMAGE_SUFFIXES)
    drawn_folders = set()
    if output:
        suffixes |= VIDEO_SUFFIXES
        ours = [(output / PICTURES).resolve(), (output / VIDEOS).resolve()]
        drawn_folders = {inner for inner in tree.names if inner.resolve() in ours}
    draft_folders = {inner for inner in tree.names if is_in_drafts(inner, folder)}
    for file in tree.files(suffixes):
        is_drawn = file.parent in drawn_folders and is_marked(file)
        if not (is_drawn or file.parent in draft_folders):
            yield file


def skip_warning(fault: str) -> str:
    """Words the fault of an image that has no annotations, and is simply skipped."""
    return f"{fault.removesuffix(' Replace it, or remove its annotations.')} It is skipped."
