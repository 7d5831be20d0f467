"""The files that `predict` writes, and how it knows them for its own."""

import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from PIL import Image

from hvd_detect.data.text_files import start_of
from hvd_detect.own_files import MARK, is_marked, refuse_to_replace

LISTING, PICTURES = "detections.json", "pictures"
_QUALITY = 90
# How a listing starts. Those from before the pictures had a mark have no indent.
_STARTS, _EARLIER_STARTS = ('[\n {"file_name": ', "[\n \n]"), ('[\n{"file_name": ', "[\n\n]")


def listing_text(lines: Sequence[str]) -> str:
    return "[\n " + ",\n ".join(lines) + "\n]\n"


def encoded(picture: Image.Image) -> bytes:
    picture.save(content := io.BytesIO(), "JPEG", quality=_QUALITY, comment=MARK)
    return content.getvalue()


def picture_names(images: Sequence[str]) -> list[str]:
    names: dict[str, str] = {}
    for image in images:
        name = f"{Path(image).stem}.jpg"
        while name.casefold() in names:
            name = f"{Path(name).stem}-{len(names) + 1}.jpg"
        names[name.casefold()] = name
    return list(names.values())


def is_drawn(picture: Path) -> bool:
    if is_marked(picture):
        return True
    if not start_of(picture.parent.parent / LISTING).startswith(_EARLIER_STARTS):
        return False
    with suppress(OSError), Image.open(picture) as image:
        ours = Image.open(io.BytesIO(encoded(Image.new("RGB", (8, 8)))))
        is_alike = getattr(image, "quantization", None) == getattr(ours, "quantization", ())
        return is_alike and "exif" not in image.info
    return False


def refuse_other_files(output: Path, pictures: Sequence[str]) -> None:
    starts = (*_STARTS, *_EARLIER_STARTS)
    refuse_to_replace([output / LISTING], "--output", lambda x: start_of(x).startswith(starts))
    refuse_to_replace([output / PICTURES / name for name in pictures], "--output", is_drawn)
