"""Fetches an image as bytes that TensorFlow can decode, checked against its annotation."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from hvd_detect.data.example import Example
from hvd_detect.data.files.record_files import Record, read_record
from hvd_detect.data.files.text_files import refuse_lfs_pointer, start_of
from hvd_detect.data.problems import DataError
from hvd_detect.errors import InputError
from hvd_detect.system.limits import MOST_PIXELS

_DECODED_BY_TENSORFLOW = ("JPEG", "MPO", "PNG")
# EXIF orientations: the one that changes nothing, those that swap the height and the width, and
# what makes each of them upright.
UPRIGHT = 1
_SIDEWAYS = (5, 6, 7, 8)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_FIX = "Replace it, or remove its annotations."

# MOST_PIXELS takes the place of Pillow's limit.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


def upright_size(file: str | Path) -> tuple[int, int]:
    """The height and width of an image file, after its EXIF rotation."""
    with _opened(Path(file), (str(file), "")) as image:
        return _size(image, _orientation(image))


def stored_size(content: bytes, place: tuple[str, str]) -> tuple[int, int]:
    """The height and width of an encoded image, without its EXIF rotation."""
    with _opened(content, place) as image:
        return _size(image, UPRIGHT)


def header_size(image: str | Record, is_turned: bool) -> tuple[int, int]:
    """The height and width in an image's header, after its EXIF rotation if `is_turned`."""
    source = Path(image) if isinstance(image, str) else _in_record(image)
    with _opened(source, (str(image), "")) as opened:
        return _size(opened, _orientation(opened) if is_turned else UPRIGHT)


def exif_sign(example: Example) -> str | None:
    """Tells from the annotated size whether the labeller saw the image's EXIF rotation.

    Returns the name of a field of `ExifSigns`, or None if there is no rotation or no size fits.
    """
    with _opened(_path_or_bytes(example), example.place) as image:
        orientation = _orientation(image)
        if orientation == UPRIGHT:
            return None
        fits_as_stored = _size(image, UPRIGHT) == example.size
        fits_rotated = _size(image, orientation) == example.size
    if fits_as_stored and fits_rotated:
        return "unclear"
    if fits_as_stored:
        return "ignored"
    if fits_rotated:
        return "applied"
    return None


def _path_or_bytes(example: Example) -> Path | bytes:
    """The image's path if it has one, so that no more than its header need be read."""
    return example.image if isinstance(example.image, Path) else stored_bytes(example)


def _in_record(record: Record) -> bytes:
    return read_record(record)["image/encoded"].bytes_list.value[0]


def stored_bytes(example: Example) -> bytes:
    """The encoded image, as its file or its record holds it."""
    if isinstance(example.image, Record):
        return _in_record(example.image)
    with _reading(example.place):
        return example.image.read_bytes() if isinstance(example.image, Path) else example.image


def check_header(example: Example) -> None:
    """Raises a DataError if the image's header is unreadable or disagrees with the annotation."""
    with _opened(_path_or_bytes(example), example.place) as image:
        _checked_orientation(image, example)


def check_pixels(example: Example, content: bytes) -> None:
    """Like `check_header`, but also decodes the image, whose stored bytes are `content`."""
    with _opened(content, example.place) as image:
        _checked_orientation(image, example)
        # A JPEG is then decoded at an eighth of its size, though every byte is read.
        image.draft(None, (1, 1))
        image.load()


def encoded_image(example: Example) -> tuple[bytes, int]:
    """The image as a JPEG or PNG, and the EXIF orientation to apply so that the boxes fit."""
    if example.tile:
        return as_png(load_picture(example), effort=0), UPRIGHT
    content = stored_bytes(example)
    with _opened(content, example.place) as image:
        orientation = _checked_orientation(image, example)
        if image.format in _DECODED_BY_TENSORFLOW:
            return content, orientation
        return as_png(_as_rgb(image), effort=0), orientation


def load_picture(example: Example) -> Image.Image:
    """Decodes an example's image to RGB, rotated and cropped so that its boxes fit."""
    if example.tile:
        x, y, _ = example.tile
        height, width = example.size
        return load_picture(example.whole).crop((x, y, x + width, y + height))
    with _opened(stored_bytes(example), example.place) as image:
        orientation = _checked_orientation(image, example)
        picture = _as_rgb(image)
        return picture if orientation == UPRIGHT else picture.transpose(_TURNS[orientation])


def upright_pixels(image: str | PathLike[str] | Image.Image | np.ndarray) -> np.ndarray:
    """Decodes an image that has no annotation, and rotates it as its EXIF or XMP says.

    Returns [height, width, 3], uint8.
    """
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
            raise InputError(
                f"an image must be uint8 RGB, [height, width, 3], not {image.dtype} {image.shape}."
            )
        return image
    if isinstance(image, Image.Image):
        _require_known_range(image, (getattr(image, "filename", "") or "the image", ""))
        return np.asarray(_as_rgb(ImageOps.exif_transpose(image)))
    with _opened(Path(image), (str(image), "")) as opened:
        return upright_pixels(opened)


def usual_suffix(example: Example, content: bytes) -> str:
    """The suffix that a file with this content would usually have, such as ".jpg"."""
    with _opened(content, example.place) as image:
        return ".jpg" if image.format in ("JPEG", "MPO") else f".{image.format}".lower()


def as_png(image: Image.Image, effort: int = 6) -> bytes:
    """Encodes an image as a PNG. `effort` is the level of compression, from 0 to 9."""
    encoded = io.BytesIO()
    image.save(encoded, "PNG", compress_level=effort)
    return encoded.getvalue()


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        # Pillow would clip it to white. TensorFlow keeps the high byte.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode == "P":
        # Pillow warns if a palette with transparency goes straight to RGB.
        image = image.convert("RGBA")
    return image.convert("RGB")


@contextmanager
def _reading(place: tuple[str, str]) -> Iterator[None]:
    """Turns the errors of reading an image into DataErrors about its `place`."""
    try:
        yield
    except FileNotFoundError as error:
        raise DataError(*place, "is missing. Put it there, or correct its name.") from error
    except Image.UnidentifiedImageError as error:
        raise DataError(*place, f"is not an image of a kind that can be decoded. {_FIX}") from error
    except Image.DecompressionBombError as error:
        text = f"is above the limit of {MOST_PIXELS // 10**6} megapixels. Cut it into tiles."
        raise DataError(*place, text) from error
    except (OSError, ValueError, SyntaxError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(*place, f"cannot be read as an image: {cause}. {_FIX}") from error


@contextmanager
def _opened(source: Path | bytes, place: tuple[str, str]) -> Iterator[Image.Image]:
    """Opens an image without decoding it. Errors within the block become DataErrors too."""
    with _reading(place):
        try:
            image = Image.open(source if isinstance(source, Path) else io.BytesIO(source))
        except Image.UnidentifiedImageError:
            start = start_of(source).encode() if isinstance(source, Path) else source
            refuse_lfs_pointer(start, place[0])
            raise
        with image:
            if image.height * image.width > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image


def _orientation(image: Image.Image) -> int:
    # Asked for EXIF that its header lacks, Pillow would decode a whole PNG to look further.
    if "exif" not in image.info:
        return UPRIGHT
    tag = image.getexif().get(ExifTags.Base.Orientation)
    return tag if tag in _TURNS else UPRIGHT


def _size(image: Image.Image, orientation: int) -> tuple[int, int]:
    """The height and width that the image has once this orientation is applied."""
    if orientation in _SIDEWAYS:
        return image.width, image.height
    return image.height, image.width


def _require_known_range(image: Image.Image, place: tuple[str, str]) -> None:
    if image.mode in ("I", "F"):
        raise DataError(
            *place,
            "has 32 bits a pixel, and which of its values are black and white is not known. "
            "Convert it to 8 or 16 bits.",
        )


def _checked_orientation(image: Image.Image, example: Example) -> int:
    """The orientation that gives the image its annotated size: either EXIF's, or none.

    Raises a DataError if neither does, or if the image's pixels cannot be used.
    """
    _require_known_range(image, example.place)
    by_preference = [_orientation(image), UPRIGHT]
    if example.as_stored:
        by_preference.reverse()
    for orientation in by_preference:
        if _size(image, orientation) == example.size:
            return orientation
    height, width = example.size
    raise DataError(
        *example.place,
        f"is {image.width} x {image.height} px, but was annotated at {width} x {height}. Whether "
        "it was scaled or cropped cannot be told: restore the image, or correct its size and "
        "boxes.",
    )
