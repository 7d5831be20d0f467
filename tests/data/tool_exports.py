"""The set of formats.py as labelling tools and public datasets save it, without the package's help.

Each function returns one of its label files.
"""

import base64
import json
import zlib

import numpy as np
import tensorflow as tf

from tests.data import formats
from tests.data.formats import HEIGHT, NAMES, OBJECTS, SIZE, WIDTH, images, written
from tests.sample_data import write_voc


def lines(folder, line_of, suffix=".txt"):
    for image, objects in OBJECTS.items():
        text = "".join(line_of(name, *box) + "\n" for name, box in objects)
        written(folder / f"{image}{suffix}", text)
    return folder / f"a{suffix}"


def yolo_line(name, x0, y0, x1, y1):
    box = (x0 + x1) / 2 / WIDTH, (y0 + y1) / 2 / HEIGHT, (x1 - x0) / WIDTH, (y1 - y0) / HEIGHT
    return f"{NAMES.index(name)} " + " ".join(f"{each:.6f}" for each in box)


def labelimg_yolo(folder):
    images(folder)
    written(folder / "classes.txt", "cat\ndog\n")
    return lines(folder, yolo_line)


def label_studio_yolo(folder):
    images(folder / "images")
    written(folder / "classes.txt", "cat\ndog\n")
    written(folder / "notes.json", json.dumps({"categories": [{"id": 0, "name": "cat"}]}))
    return lines(folder / "labels", yolo_line)


def cvat_yolo(folder):
    images(folder / "obj_train_data")
    written(folder / "obj.names", "cat\ndog\n")
    keys = "classes = 2\ntrain = data/train.txt\nvalid = data/test.txt\nnames = data/obj.names\n"
    written(folder / "obj.data", keys)
    written(folder / "train.txt", "".join(f"data/obj_train_data/{x}.jpg\n" for x in OBJECTS))
    return lines(folder / "obj_train_data", yolo_line)


def kitti(folder):
    images(folder / "training" / "image_2")
    form = "{} 0.00 0 -1.57 {}.00 {}.00 {}.00 {}.00 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59"
    return lines(folder / "training" / "label_2", form.format)


def visdrone(folder):
    images(folder / "VisDrone2019-DET-train" / "images")

    def line(name, x0, y0, x1, y1):
        return f"{x0},{y0},{x1 - x0},{y1 - y0},1,{4 + NAMES.index(name)},0,1"

    return lines(folder / "VisDrone2019-DET-train" / "annotations", line)


def dota(folder):
    images(folder / "images")
    return lines(folder / "labelTxt", "{1} {2} {3} {2} {3} {4} {1} {4} {0} 0".format)


def oid_toolkit(folder):
    images(folder / "Dataset" / "train" / "Cat_Dog")
    return lines(
        folder / "Dataset" / "train" / "Cat_Dog" / "Label", "{} {}.0 {}.0 {}.0 {}.0".format
    )


def rows(path, header, row_of):
    body = (row_of(x, name, *box) for x, objects in OBJECTS.items() for name, box in objects)
    return written(path, "".join(f"{row}\n" for row in (*filter(None, [header]), *body)))


def open_images(folder):
    """As FiftyOne downloads it."""
    images(folder / "train" / "data")
    written(
        folder / "train" / "metadata" / "classes.csv", '/m/0cat,cat\n/m/0dog,"dog"\n/m/0x,"a, b"\n'
    )

    def row(image, name, x0, y0, x1, y1):
        return (
            f"{image},xclick,/m/0{name},1,{x0 / WIDTH},{x1 / WIDTH},{y0 / HEIGHT},{y1 / HEIGHT},0"
        )

    header = "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsGroupOf"
    return rows(folder / "train" / "labels" / "detections.csv", header, row)


def makesense(folder, has_header=True):
    images(folder)

    def row(image, name, x0, y0, x1, y1):
        return f"{name},{x0},{y0},{x1 - x0},{y1 - y0},{image}.jpg,{WIDTH},{HEIGHT}"

    header = "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height"
    return rows(folder / "labels_my-project.csv", has_header and header, row)


def labelme_file(path, shapes):
    sizes = {"imageData": None, "imageHeight": HEIGHT, "imageWidth": WIDTH}
    content = {"version": "5.4.1", "shapes": shapes, "imagePath": f"..\\{path.stem}.jpg"} | sizes
    return written(path, json.dumps(content, indent=1))


def labelme(folder):
    images(folder)
    for image, objects in OBJECTS.items():
        shapes = [
            {"label": name, "points": [box[2:], box[:2]], "shape_type": "rectangle"}
            for name, box in objects
        ]
        labelme_file(folder / f"{image}.json", shapes)
    return folder / "a.json"


def supervisely_file(path, objects):
    content = {"tags": [], "size": {"height": HEIGHT, "width": WIDTH}, "objects": objects}
    return written(path, json.dumps(content, indent=1))


def supervisely_bitmap(pixels, origin):
    packed = base64.b64encode(zlib.compress(formats.png(pixels))).decode()
    return {"geometryType": "bitmap", "bitmap": {"data": packed, "origin": origin}}


def supervisely(folder):
    images(folder / "ds0" / "img")
    written(folder / "meta.json", json.dumps({"classes": [{"title": "cat", "shape": "rectangle"}]}))
    for image, objects in OBJECTS.items():
        entries = [
            {
                "classTitle": name,
                "geometryType": "rectangle",
                "points": {"exterior": [b[:2], b[2:]]},
            }
            for name, b in objects
        ]
        supervisely_file(folder / "ds0" / "ann" / f"{image}.jpg.json", entries)
    return folder / "ds0" / "ann" / "a.jpg.json"


def cvat(folder):
    images(folder / "images")
    box = '  <box label="{}" xtl="{}.00" ytl="{}.00" xbr="{}.00" ybr="{}.00" z_order="0"></box>\n'
    body = "".join(
        f' <image id="0" name="{image}.jpg" width="{WIDTH}" height="{HEIGHT}">\n'
        + "".join(box.format(name, *corners) for name, corners in objects)
        + " </image>\n"
        for image, objects in OBJECTS.items()
    )
    return written(
        folder / "annotations.xml", f"<annotations>\n<meta></meta>\n{body}</annotations>\n"
    )


def voc_apart(folder):
    images(folder / "export" / "photos")
    for image, objects in OBJECTS.items():
        write_voc(folder / "export" / "xmls" / f"{image}.xml", SIZE, objects)
    return folder / "export" / "xmls" / "a.xml"


def vott_records(folder):
    for image in OBJECTS:
        formats.record(folder, name=f"{image} test.tfrecord", chosen=image)
    return folder / "label_map.pbtxt"


def tfds(folder):
    (folder := folder / "pets" / "1.0.0").mkdir(parents=True)
    with tf.io.TFRecordWriter(str(folder / "pets-train.tfrecord-00000-of-00001")) as writer:
        for image, objects in OBJECTS.items():
            example = tf.train.Example()
            feature = example.features.feature
            feature["image"].bytes_list.value.extend(formats.features(folder, image)["encoded"])
            fractions = np.divide([box for _, box in objects], [WIDTH, HEIGHT] * 2)
            feature["objects/bbox"].float_list.value.extend(fractions[:, [1, 0, 3, 2]].ravel())
            feature["objects/label"].int64_list.value.extend(NAMES.index(x) for x, _ in objects)
            feature["objects/is_crowd"].int64_list.value.extend([0] * len(objects))
            writer.write(example.SerializeToString())
    return written(folder / "objects-label.labels.txt", "cat\ndog\n")


# Each with the name of its format.
TOOLS = {
    labelimg_yolo: "yolo",
    label_studio_yolo: "yolo",
    cvat_yolo: "yolo",
    kitti: "kitti",
    visdrone: "visdrone",
    dota: "dota",
    oid_toolkit: "open_images",
    open_images: "open_images",
    makesense: "makesense",
    labelme: "labelme",
    supervisely: "supervisely",
    cvat: "cvat",
    voc_apart: "voc",
    vott_records: "tfrecord",
    tfds: "tfrecord",
}
