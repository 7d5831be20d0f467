"""Images without annotations, from files and folders."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from hvd_detect import console
from hvd_detect.data.example import Split
from hvd_detect.data.formats.builder import SplitBuilder
from hvd_detect.data.formats.image_files import IMAGE_SUFFIXES, UNDECODABLE
from hvd_detect.data.formats.tree import Tree
from hvd_detect.errors import InputError
from hvd_detect.serving.prediction_files import is_drawn


def list_images(paths: Sequence[str], without: Path | None = None) -> Split:
    """The images, with their paths as ids. A file that is no image is reported and left out.

    The pictures that we drew into the folder `without` are not among them.
    """
    files: dict[Path, None] = {}
    for given in paths:
        path = Path(given).expanduser()
        if not given or not path.exists():
            raise InputError(f'"{given}" does not exist. Give images, or folders of them.')
        if without and path.resolve().is_relative_to(without.resolve()):
            raise InputError(f"{path} would be overwritten by the pictures. Use another --output.")
        found = list(_images_within(path, without)) if path.is_dir() else []
        files |= dict.fromkeys(found if path.is_dir() else [path])
    builder = SplitBuilder(", ".join(paths[:3]) + (", ..." if len(paths) > 3 else ""))
    builder.add_unannotated({str(file): file.absolute() for file in files})
    for problem in builder.problems:
        console.warn(skipped(str(problem)))
    if not builder.sizes:
        raise InputError(f"{builder.source} holds no image that can be read.")
    return builder.finish((), {}, lambda *_: ("", ""))


def _images_within(folder: Path, without: Path | None) -> Iterator[Path]:
    tree = Tree(folder)
    for inner, why in tree.passed_over:
        console.warn(f"{inner} {why}. It is skipped.")
    for file in tree.files(UNDECODABLE):
        console.warn(f"{file} is of a type that cannot be decoded. It is skipped.")
    outputs = {x for x in tree.names if without and x.resolve() == without.resolve()}
    return (x for x in tree.files(IMAGE_SUFFIXES) if not (x.parent in outputs and is_drawn(x)))


def skipped(fault: str) -> str:
    return f"{fault.removesuffix(' Replace it, or remove its annotations.')} It is skipped."
