"""One small set, written in every format without the package's help."""

import gzip
import io
import json

import numpy as np
import tensorflow as tf
from PIL import Image

from hvd_detect.config.schema import DataConfig
from hvd_detect.data.checks.survey import survey
from tests.sample_data import write_image, write_voc

SIZE = HEIGHT, WIDTH = 120, 160
NAMES = ["cat", "dog"]
OBJECTS = {
    "a": [("cat", [10, 20, 70, 60]), ("dog", [90, 50, 150, 110])],
    "b": [("dog", [30, 10, 80, 100])],
    "c": [("cat", [100, 15, 140, 55])],
}
LABEL_MAP = "item {\n  id: 1\n  name: 'cat'\n}\nitem {\n  id: 2\n  name: 'dog'\n}\n"


def images(folder):
    for name, objects in OBJECTS.items():
        write_image(folder / f"{name}.jpg", SIZE, objects, quality=95)


def voc(folder):
    images(folder)
    for name, objects in OBJECTS.items():
        write_voc(folder / f"{name}.xml", SIZE, objects)
    return folder / "a.xml"


def coco(folder):
    images(folder)
    content = {
        "images": [
            {"id": n, "file_name": f"{n}.jpg", "width": WIDTH, "height": HEIGHT} for n in OBJECTS
        ],
        "categories": [{"id": 0, "name": "cat"}, {"id": 90, "name": "dog"}],
        "annotations": [
            {"image_id": image, "category_id": 90 * NAMES.index(name), "bbox": [x, y, r - x, b - y]}
            for image, objects in OBJECTS.items()
            for name, (x, y, r, b) in objects
        ],
    }
    return written(folder / "annotations.json", json.dumps(content, indent=1))


def csv(folder):
    images(folder)
    rows = [
        ",".join(map(str, (f"{image}.jpg", WIDTH, HEIGHT, name, *box)))
        for image, objects in OBJECTS.items()
        for name, box in objects
    ]
    header = "filename,width,height,class,xmin,ymin,xmax,ymax"
    return written(folder / "labels.csv", "\n".join([header, *rows, ""]))


def yolo(folder):
    images(folder / "images" / "train")
    for image, objects in OBJECTS.items():
        lines = [
            f"{NAMES.index(name)} {(x + r) / 2 / WIDTH:.6f} {(y + b) / 2 / HEIGHT:.6f} "
            f"{(r - x) / WIDTH:.6f} {(b - y) / HEIGHT:.6f}\n"
            for name, (x, y, r, b) in objects
        ]
        written(folder / "labels" / "train" / f"{image}.txt", "".join(lines))
    written(folder / "data.yaml", "train: images/train\nnc: 2\nnames: [cat, dog]\n")
    return folder / "labels" / "train" / "a.txt"


def features(folder, image):
    objects = OBJECTS[image]
    write_image(path := folder / "scratch.jpg", SIZE, objects, quality=95)
    content, corners = (
        path.read_bytes(),
        np.divide([box for _, box in objects], [WIDTH, HEIGHT] * 2),
    )
    path.unlink()
    return {
        "encoded": [content],
        "filename": [f"{image}.jpg".encode()],
        "height": [HEIGHT],
        "width": [WIDTH],
        "object/class/text": [name.encode() for name, _ in objects],
        "object/class/label": [1 + NAMES.index(name) for name, _ in objects],
    } | {
        f"object/bbox/{key}": column.tolist()
        for key, column in zip(("xmin", "ymin", "xmax", "ymax"), corners.T, strict=True)
    }


def record(folder, change=lambda image, given: {}, name="train.record", chosen="abc"):
    """By TensorFlow's own writer. `change` gives the features to replace."""
    folder.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(folder / name)) as writer:
        for image in chosen:
            example, given = tf.train.Example(), features(folder, image)
            for key, values in (given | change(image, given)).items():
                if values:
                    kind = {bytes: "bytes", int: "int64", float: "float"}[type(values[0])]
                    feature = example.features.feature[f"image/{key}"]
                    getattr(feature, f"{kind}_list").value.extend(values)
            writer.write(example.SerializeToString())
    return written(folder / "label_map.pbtxt", LABEL_MAP)


def gzipped(path):
    path.write_bytes(gzip.compress(path.read_bytes()))


def png(pixels):
    Image.fromarray(pixels).save(encoded := io.BytesIO(), "PNG")
    return encoded.getvalue()


def written(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def replace_in(path, old, new):
    text = path.read_bytes().decode()
    assert old in text
    written(path, text.replace(old, new))


def look(path, **settings):
    return survey(DataConfig(path=str(path), **settings))


def contents(split):
    return [
        [(split.classes[n], box) for n, box in zip(x.labels, x.boxes.tolist(), strict=True)]
        for x in split.examples
    ]


def assert_clean(path, **settings):
    found = look(path, **settings)
    assert found.errors == []
    assert contents(found.splits["train"]) == list(OBJECTS.values())
    return found


WRITERS = {"voc": voc, "coco": coco, "csv": csv, "yolo": yolo, "tfrecord": record}
