"""Images without annotations, and videos, from files and folders."""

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
    """A file that is no image is reported and left out.

    For `predict`, `output` is given: videos count then, and what we wrote there does not.
    """
    files: dict[Path, None] = {}
    for given in paths:
        path = Path(given).expanduser()
        if not given or not path.exists():
            raise InputError(f'"{given}" does not exist. Give images, or folders of them.')
        if output and path.resolve().is_relative_to((output / PICTURES).resolve()):
            raise InputError(f"{path} would be overwritten by the pictures. Use another --output.")
        files |= dict.fromkeys(_files_within(path, output) if path.is_dir() else [path])
    videos = [file for file in files if output and file.suffix.lower() in VIDEO_SUFFIXES]
    is_video = set(videos)
    builder = SplitBuilder(", ".join(paths[:3]) + (", ..." if len(paths) > 3 else ""))
    builder.add_unannotated({str(file): file.absolute() for file in files if file not in is_video})
    for problem in builder.problems:
        console.warn(skipped(str(problem)))
    if not (builder.sizes or videos):
        raise InputError(f"{builder.source} holds no image that can be read.")
    return Inputs(builder.finish((), {}, lambda *_: ("", "")), videos)


def _files_within(folder: Path, output: Path | None) -> Iterator[Path]:
    tree = Tree(folder)
    for inner, why in tree.passed_over:
        console.warn(f"{inner} {why}. It is skipped.")
    for file in tree.files(UNDECODABLE):
        console.warn(f"{file} is of a type that cannot be decoded. It is skipped.")
    ours = [(output / name).resolve() for name in (PICTURES, VIDEOS)] if output else []
    outputs = {x for x in tree.names if x.resolve() in ours}
    copies = {x for x in tree.names if is_in_drafts(x, folder)}
    for file in tree.files({*IMAGE_SUFFIXES, *(VIDEO_SUFFIXES if output else ())}):
        if not (file.parent in copies or (file.parent in outputs and is_marked(file))):
            yield file


def skipped(fault: str) -> str:
    return f"{fault.removesuffix(' Replace it, or remove its annotations.')} It is skipped."
