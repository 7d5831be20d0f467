"""Images without annotations, from files and folders."""

from collections.abc import Sequence
from pathlib import Path

from hvd_detect import console
from hvd_detect.data.example import Split
from hvd_detect.data.formats.builder import SplitBuilder
from hvd_detect.data.formats.image_files import IMAGE_SUFFIXES, files_in, folders_within
from hvd_detect.errors import InputError


def list_images(paths: Sequence[str], without: Path | None = None) -> Split:
    """The images, with their paths as ids. A file that is no image is reported and left out."""
    files: dict[Path, None] = {}
    for given in paths:
        path = Path(given).expanduser()
        if not given or not path.exists():
            raise InputError(f'"{given}" does not exist. Give images, or folders of them.')
        if without and path.resolve().is_relative_to(without.resolve()):
            raise InputError(f"{path} would be overwritten by the pictures. Use another --output.")
        folders = folders_within(path) if path.is_dir() else []
        folders = [
            x for x in folders if not (without and x.resolve().is_relative_to(without.resolve()))
        ]
        found = [file for folder in folders for file in files_in(folder, IMAGE_SUFFIXES)]
        files |= dict.fromkeys(found if path.is_dir() else [path])
    builder = SplitBuilder(", ".join(paths[:3]) + (", ..." if len(paths) > 3 else ""))
    builder.add_unannotated({str(file): file.absolute() for file in files})
    for problem in builder.problems:
        console.warn(skipped(str(problem)))
    if not builder.sizes:
        raise InputError(f"{builder.source} holds no image that can be read.")
    return builder.finish((), {}, lambda *_: ("", ""))


def skipped(fault: str) -> str:
    return f"{fault.removesuffix(' Replace it, or remove its annotations.')} It is skipped."
