"""Small datasets that the tests write: a coloured rectangle lies exactly under every box."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hvd_detect.config.schema import AugmentConfig, DataConfig
from hvd_detect.data.formats.builder import SplitBuilder

COLOURS = {"cat": (250, 10, 10), "dog": (10, 10, 250)}
KEYPOINTS = ["left_ear", "right_ear", "chin"]
SHARED = Path(__file__).parents[2] / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/data is absent")


def make_split(image, size, objects, classes=("cat", "dog")):
    """Of one image. objects: the arguments of `add_box`, with a plain `outline`."""
    builder = SplitBuilder("val.json")
    builder.add_image("a", str(image), size)
    for each in objects:
        outline = builder.outlines.add(each.get("outline"))
        builder.add_box(0, 0, **{"label": 0} | each | {"outline": outline})
    return builder.finish(tuple(classes), {}, lambda *_: ("val.json", ""))


def write_image(path, size, objects=(), seed=0, **options):
    """objects: (name, [x0, y0, x1, y1])"""
    pixels = np.random.default_rng(len(objects) + 10 * seed).integers(90, 140, (*size, 3), np.uint8)
    for name, (x0, y0, x1, y1) in objects:
        pixels[y0:y1, x0:x1] = COLOURS.get(name, 255)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def write_coco(folder, sizes, seed=0, names=("cat", "dog"), keypoints=False):
    """Image i has i % 3 objects, whose keypoints lie near their rim. Returns the file."""
    random = np.random.default_rng(seed)
    images, annotations = [], []
    for index, (height, width) in enumerate(sizes):
        objects = []
        for _ in range(index % 3):
            w, h = random.integers(12, 28, 2).tolist()
            x, y = int(random.integers(width - w)), int(random.integers(height - h))
            label = int(random.integers(len(names)))
            objects.append((names[label], [x, y, x + w, y + h]))
            polygon = [x, y, x + w, y, x + w, y + h, x, y + h]
            entry = {"image_id": index, "category_id": label + 1, "bbox": [x, y, w, h]}
            if keypoints:
                entry["keypoints"] = [x + 2, y + 2, 2, x + w - 2, y + 2, 2, x + w / 2, y + h - 2, 1]
                # Without an area, keypoints are scored as if the object filled half its box.
                entry["area"] = w * h
            annotations.append(entry | {"id": len(annotations), "segmentation": [polygon]})
        write_image(folder / f"{index}.png", (height, width), objects, seed)
        images.append({"id": index, "file_name": f"{index}.png", "height": height, "width": width})
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(names)]
    for each in categories if keypoints else ():
        each |= {"keypoints": KEYPOINTS, "skeleton": [[1, 3], [2, 3]]}
    content = {"images": images, "annotations": annotations, "categories": categories}
    return write_json(folder / "annotations.json", content)


def write_class_folders(folder, count):
    for index in range(count):
        name = list(COLOURS)[index % 2]
        objects = [(name, [index % 30, 10, index % 30 + 20, 30])]
        write_image(folder / name / f"{index}.png", (48, 64), objects, seed=index)


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def write_voc(path, size, objects, difficult=()):
    parts = [
        f"<object><name>{name}</name><difficult>{int(index in difficult)}</difficult><bndbox>"
        f"<xmin>{x0}</xmin><ymin>{y0}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
        for index, (name, (x0, y0, x1, y1)) in enumerate(objects)
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        f"<annotation><filename>{path.stem}.png</filename><size><width>{size[1]}</width>"
        f"<height>{size[0]}</height></size>{''.join(parts)}</annotation>"
    )


PLAIN = DataConfig(augment=AugmentConfig(flip=0))
