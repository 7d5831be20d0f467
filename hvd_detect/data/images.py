"""Image files: finding them, checking them, and fetching bytes that TensorFlow can decode."""

import io
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import ExifTags, Image, ImageOps

from hvd_detect.data.example import Example
from hvd_detect.errors import InputError

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp"}
_DECODED_BY_TENSORFLOW = ("JPEG", "MPO", "PNG")
_SIDEWAYS = (5, 6, 7, 8)


def files_in(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """In order of name, without hidden files such as a Mac's `._*`."""
    files = sorted(folder.iterdir()) if folder.is_dir() else []
    return [file for file in files if file.suffix.lower() in suffixes and file.name[0] != "."]


def upright_size(file: Path) -> tuple[int, int]:
    with _opened(file, str(file)) as image:
        return _upright_size(image)


def check_header(example: Example) -> None:
    with _opened(example.image, example.name) as image:
        _check(image, example)


def encoded_image(example: Example) -> bytes:
    """A JPEG or PNG with the size and the orientation that its boxes were drawn on."""
    with _opened(example.image, example.name) as image:
        turn = _check(image, example)
        if not turn and image.format in _DECODED_BY_TENSORFLOW:
            return example.image.read_bytes() if isinstance(example.image, Path) else example.image
        encoded = io.BytesIO()
        upright = ImageOps.exif_transpose(image) if turn else image
        upright.convert("RGB").save(encoded, "PNG", compress_level=0)
        return encoded.getvalue()


def load_picture(example: Example) -> Image.Image:
    with _opened(encoded_image(example), example.name) as image:
        return image.convert("RGB")


@contextmanager
def _opened(source: Path | bytes, name: str) -> Iterator[Image.Image]:
    try:
        with Image.open(source if isinstance(source, Path) else io.BytesIO(source)) as image:
            yield image
    except (OSError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or str(error).partition(" file '")[0]
        raise InputError(
            f"{name} cannot be read as an image: {cause}. Replace it, or remove its annotations."
        ) from error


def _orientation(image: Image.Image) -> int:
    # Asked for EXIF that its header lacks, Pillow would decode a whole PNG to look further.
    return image.getexif().get(ExifTags.Base.Orientation, 1) if "exif" in image.info else 1


def _upright_size(image: Image.Image) -> tuple[int, int]:
    return image.size if _orientation(image) in _SIDEWAYS else (image.height, image.width)


def _check(image: Image.Image, example: Example) -> bool:
    """Returns whether to obey the EXIF rotation: the annotated size shows if the labeller did."""
    if image.mode.startswith(("I", "F")):
        raise InputError(
            f"{example.name} has more than 8 bits a pixel, and which of its values are black and "
            "white is not known. Convert it to an 8-bit image."
        )
    if _orientation(image) != 1 and _upright_size(image) == example.size:
        return True
    if (image.height, image.width) == example.size:
        return False
    raise InputError(
        f"{example.name} is {image.width} x {image.height} px, but was annotated at "
        f"{example.size[1]} x {example.size[0]}. Restore the image, or correct its size and boxes."
    )
