"""Reads CVAT's XML, "for images" and "for video": one file for all images."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from xml.etree.ElementTree import Element

import numpy as np

from hvd_detect.data.discovery.image_files import ImageFinder
from hvd_detect.data.discovery.sources import SPLITS, split_named
from hvd_detect.data.example import Split
from hvd_detect.data.files.text_files import flag, number, read_bytes, side, start_of
from hvd_detect.data.files.xml_files import read_xml
from hvd_detect.data.formats import drawn_shapes
from hvd_detect.data.formats.builder import SplitBuilder, check_count
from hvd_detect.data.formats.drawn_shapes import Boxless, NamedObjects, Shape, Size
from hvd_detect.data.formats.reading import ReadOptions
from hvd_detect.data.images import upright_size
from hvd_detect.data.problems import DataError, at_place
from hvd_detect.system.limits import MOST_XML_BYTES

_ROOT = re.compile(r"<annotations[\s>]")


def recognises(file: Path) -> bool:
    start = start_of(file)
    return bool(_ROOT.search(start)) and any(x in start for x in ("<image ", "<track ", "<meta>"))


def splits_in(file: Path) -> list[str]:
    """A project's subsets, where they say which split they are. The others are for training."""
    subsets = set(re.findall(rb'subset="([^"]{0,200})"', read_bytes(file, MOST_XML_BYTES)))
    found = {_split(name.decode(errors="replace")) for name in subsets}
    return [split for split in SPLITS if split in found]


def read_cvat(file: Path, split: str | None, reading: ReadOptions) -> Split:
    builder = SplitBuilder(f"{file} ({split})" if split else file, reading.exif)
    root, names = read_xml(file, MOST_XML_BYTES), list[str]()
    objects = NamedObjects(builder, lambda i, n: (str(file), f"{names[i]}, shape {n}"))
    finders: dict[str, ImageFinder] = {}
    for entry in builder.until_hopeless((*root.findall("image"), *_frames(root, file)), file):
        name, subset = entry.get("name", ""), entry.get("subset", "")
        if split and _split(subset) != split:
            continue
        with builder.noting_errors(), at_place(file, name):
            if not name:
                raise ValueError("an <image> has no name. Give it its file's.")
            check_count(len(entry), file, name)
            if (inner := subset or file.stem) not in finders:
                finders[inner] = ImageFinder(file, (f"images/{inner}", "images", inner, "", "data"))
            picture = finders[inner].find(name)
            height, width = (side(entry.get(key, ""), key) for key in ("height", "width"))
            builder.made_from += [] if height and width else [picture]
            size = (height, width) if height and width else upright_size(picture)
            image = builder.add_image(PureWindowsPath(name).stem, picture, size)
            names.append(name)
            for count, shape in enumerate(entry, 1):
                with builder.noting_errors(), at_place(file, f"{name}, shape {count}"):
                    if not flag(shape.get("outside", ""), "outside"):
                        objects.add(image, count, _figure(shape, builder.sizes[image]))
    builder.made_from += [file, *(folder for each in finders.values() for folder in each.searched)]
    return objects.finish()


def _split(subset: str) -> str:
    return split_named(subset) or "train"


def _frames(root: Element, file: Path) -> Iterator[Element]:
    """A video's tracks as images. CVAT writes a track's shape for each frame."""
    tracks = root.findall("track")
    if len({track.get("task_id") for track in tracks}) > 1:
        text = 'has tracks of several videos. Export the project as "CVAT for images".'
        raise DataError(file, "", text)
    frames: dict[tuple[str, str], list[Element]] = defaultdict(list)
    for track in tracks:
        for shape in track:
            shape.set("label", track.get("label", ""))
            frames[shape.get("frame", "").zfill(6), track.get("subset", "")].append(shape)
    for (frame, subset), shapes in sorted(frames.items(), key=lambda each: each[0]):
        image = Element("image", name=f"frame_{frame}", subset=subset)
        image.extend(shapes)
        yield image


def _figure(shape: Element, size: Size) -> Shape | Boxless:
    def values(*keys: str) -> list[float]:
        return [number(shape.get(key, ""), key) for key in keys]

    if shape.tag not in ("box", "polygon", "ellipse", "mask"):
        return Boxless(shape.tag)
    name = drawn_shapes.class_name(shape.get("label"))
    degrees = number(shape.get("rotation", "0"), "rotation")
    if shape.tag == "box":
        return drawn_shapes.rotated(name, values("xtl", "ytl", "xbr", "ybr"), degrees)
    if shape.tag == "ellipse":
        return drawn_shapes.ellipse(name, values("cx", "cy"), values("rx", "ry"), degrees)
    if shape.tag == "polygon":
        pairs = (point.partition(",")[::2] for point in shape.get("points", "").split(";"))
        points = [[number(each, "each point") for each in pair] for pair in pairs]
        return drawn_shapes.polygon(name, drawn_shapes.as_points(points, 3))
    # The runs go row by row through the mask's own box, and begin outside the object.
    height, width = (side(shape.get(key, ""), key) for key in ("height", "width"))
    runs = [side(each, "each run of rle") for each in shape.get("rle", "").split(",")]
    if sum(runs) != height * width or max(height - size[0], width - size[1]) > 1:
        raise ValueError(f"its rle does not fill {width} x {height} px within the image.")
    pixels = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
    return drawn_shapes.bitmap(name, pixels, values("left", "top"), size)
