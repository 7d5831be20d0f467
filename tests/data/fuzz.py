"""Coverage-guided fuzzing of one reader: anything but a result or an InputError is a bug.

pip install atheris
python -m tests.data.fuzz csv -max_total_time=600

A reader is voc, coco, csv, yolo, tfrecord, data.yaml, label_map, config, results, classes.txt,
obj.data, tfds_record, zip, mask.png, dataset_card or a function of tool_exports.py.
"""

import base64
import io
import os
import shutil
import sys
import tempfile
import warnings
import zipfile
import zlib
from pathlib import Path

import atheris
import numpy as np
from PIL import Image

from hvd_detect.system.quiet_tensorflow import tensorflow

tensorflow()
with atheris.instrument_imports(include=["hvd_detect"]):
    from hvd_detect.config.loading import make_config, read_settings
    from hvd_detect.data.files.record_files import features_of, framed, scan_records
    from hvd_detect.data.formats import index_cache
    from hvd_detect.data.formats.label_map import read_label_map
    from hvd_detect.data.formats.layouts import find_splits
    from hvd_detect.data.outlines import to_rle
    from hvd_detect.errors import InputError
    from hvd_detect.evaluation.results_file import score_results
    from hvd_detect.system import console
    from tests.data import formats, tool_exports
    from tests.sample_data import write_json

WORDS = [*"\",;\t{}[]<>:'#&*", "nan", "1e999", "-1", "null", "1,234", "\\\\", "9" * 30, "../"]
WORDS += ['"segmentation":[[1,2,30,4,5,60]],', '"segmentation":{"size":[120,160],"counts":"0"},']
TOOLS = {write.__name__: write for write in tool_exports.TOOLS}


def add_shapes(target, file):
    """One of each kind, since a fuzzer would hardly invent them."""
    pixels, points = np.eye(3, dtype=np.uint8), [[1, 2], [30, 4], [5, 60], [2, 9]]
    if target == "labelme":
        shape = {"label": "a", "points": points, "group_id": 1}
        shape["mask"] = base64.b64encode(formats.png(pixels)).decode()
        kinds = "polygon", "rectangle", "circle", "rotation", "mask"
        tool_exports.labelme_file(file, [shape | {"shape_type": kind} for kind in kinds])
    elif target == "supervisely":
        polygon = {"geometryType": "polygon", "points": {"exterior": points, "interior": [points]}}
        shapes = polygon, tool_exports.supervisely_bitmap(pixels, [3, 4])
        tool_exports.supervisely_file(file, [shape | {"classTitle": "a"} for shape in shapes])
    elif target == "cvat":
        shapes = (
            '<mask label="a" rle="1, 2, 3" left="4" top="6" width="3" height="2"/>'
            '<polygon label="a" points="1,2;30,4;5,60"/>'
            '<ellipse label="a" cx="9" cy="9" rx="3" ry="4" rotation="30"/></image>'
            '<track label="a"><box frame="1" outside="0" xtl="1" ytl="2" xbr="3" ybr="4"/></track>'
        )
        formats.written(file, file.read_text().replace("</image>", shapes, 1))


def add_json_shapes(target, file):
    if target == "via_1":
        content = tool_exports.via_images()
        shape = {"cx": 9, "cy": 9, "r": 3, "rx": 3, "ry": 4, "theta": 0.5}
        shape |= {"all_points_x": [1, 30, 5, 1], "all_points_y": [2, 4, 60, 2]}
        content["a.jpg999"]["regions"] += [
            {"shape_attributes": shape | {"name": kind}, "region_attributes": {"type": {"a": True}}}
            for kind in ("circle", "ellipse", "polygon", "polyline", "extreme_circle")
        ]
        for region in content["a.jpg999"]["regions"]:
            region["region_attributes"]["class"] = "a"
        tool_exports.dumped(file, {"a": content["a.jpg999"]})
    elif target == "label_studio":
        values = (
            {"points": [[1, 2], [30, 4], [5, 60]], "polygonlabels": ["a"]},
            {"x": 9, "y": 9, "radiusX": 3, "radiusY": 4, "rotation": 30, "ellipselabels": ["a"]},
            {"rle": tool_exports.label_studio_brush(np.ones(formats.SIZE, bool)), "labels": ["a"]},
        )
        tasks = tool_exports.label_studio_tasks()
        tasks[0]["annotations"].append(tool_exports.label_studio_annotation(values))
        write_json(file, tasks)


def with_png_checksums(content):
    """Few variations would pass the checksums."""
    mended, start = bytearray(content), 8
    while (end := start + 8 + int.from_bytes(content[start : start + 4])) + 4 <= len(content):
        mended[end : end + 4] = zlib.crc32(content[start + 4 : end]).to_bytes(4)
        start = end + 4
    return bytes(mended)


def prepare_zip(folder):
    os.environ["XDG_CACHE_HOME"] = str(cache := folder.parent / "cache")
    with zipfile.ZipFile(seed := io.BytesIO(), "w") as archive:
        archive.writestr("pets/", "")
        archive.writestr("pets/a.png", formats.png(np.zeros((9, 9), np.uint8)))
        archive.writestr("pets/a.txt", "0 0.5 0.5 0.5 0.5\n", zipfile.ZIP_DEFLATED)
        archive.writestr("pets/classes.txt", "caf\xe9\n")

    def read():
        shutil.rmtree(cache, ignore_errors=True)
        try:
            for source in find_splits(str(folder / "pets.zip")).values():
                source.read()
        finally:
            for written in filter(Path.is_file, cache.rglob("*")):
                assert written.name == ".lock" or "pets.zip" in written.parts
            assert len(list(folder.iterdir())) == 1

    return folder / "pets.zip", seed.getvalue(), bytes, read


def prepare(target, folder):
    """The file to vary, its first content, what to make of a variation, and how to read it."""

    def read_all():
        for source in find_splits(str(folder)).values():
            for example in source.read().examples:
                assert ((example.boxes >= 0) & (example.boxes <= example.size[::-1] * 2)).all()
                for outline in filter(None, example.outlines()):
                    to_rle(outline, example.size)

    if target in ("voc", "coco", "csv", "yolo"):
        file = formats.WRITERS[target](folder)
    elif target in TOOLS:
        file = TOOLS[target](folder)
        add_shapes(target, file)
        add_json_shapes(target, file)
    elif target == "zip":
        return prepare_zip(folder)
    elif target == "mask.png":
        file = tool_exports.cvat_masks(folder).parent / "SegmentationObject" / "b.png"
        return file, file.read_bytes(), with_png_checksums, read_all
    elif target == "dataset_card":
        tool_exports.hugging_face(folder)
        file = folder / "README.md"
    elif target in ("classes.txt", "obj.data"):
        (tool_exports.cvat_yolo if target == "obj.data" else tool_exports.labelimg_yolo)(folder)
        file = folder / target
    elif target == "results":
        data, entry = formats.coco(folder), {"image_id": "a", "category_id": 0, "score": 0.5}
        outlines = [[10, 20, 70, 20, 70, 60]], {"size": [120, 160], "counts": [9, 11, 19180]}
        entries = [entry | {"bbox": [10, 20, 60, 40], "segmentation": x} for x in outlines]
        file = write_json(folder.parent / "results.json", entries)
        return file, file.read_bytes(), bytes, lambda: score_results(file, str(data), 100)
    elif target == "tfds_record":
        file = next(tool_exports.tfds(folder).parent.glob("*.tfrecord*"))
        record, first = next(scan_records(str(file)))
        features = features_of(record, first)
        del features["image/encoded"]
        features["image"].bytes_list.value[:] = [formats.png(np.zeros((9, 9), np.uint8))]
        seed = tensorflow().train.Example(features={"feature": features}).SerializeToString()
        return file, seed, framed, read_all
    elif target == "data.yaml":
        file = formats.yolo(folder).parents[2] / target
        # A path such as "/" is a sound one, whose images would take long to list.
        return file, file.read_bytes(), bytes, lambda: find_splits(str(file))
    elif target == "label_map":
        file = formats.record(folder)
        return file, file.read_bytes(), bytes, lambda: read_label_map(str(file))
    elif target == "config":
        file, seed = folder / "config.yaml", (Path(__file__).parents[1] / "tiny.yaml").read_bytes()
        return file, seed, bytes, lambda: make_config(read_settings(str(file)))
    else:
        # With sound checksums, or few variations would reach the features.
        formats.record(folder, lambda *_: {"encoded": [b"x"], "object/mask": [b"y"]}, chosen="b")
        file = folder / "train.record"
        return (
            file,
            file.read_bytes()[12:-4],
            lambda x: framed(x) + x[:20] * (len(x) % 7 == 0),
            read_all,
        )
    return file, file.read_bytes(), bytes, read_all


def main(target, options, folder):
    file, seed, wrap, read = prepare(target, folder / "data")
    file.parent.mkdir(exist_ok=True)
    console.warn = lambda _: None
    index_cache._keep = lambda *_: None
    warnings.simplefilter("error", RuntimeWarning)
    # The product ignores this one, since it has its own limits on an image's size.
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    (folder / "corpus").mkdir()
    (folder / "corpus" / "seed").write_bytes(seed)
    quoted = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in WORDS)
    (folder / "words").write_text("".join(f'"{word}"\n' for word in quoted))

    def try_one(content):
        file.write_bytes(wrap(content))
        try:
            read()
        except InputError as error:
            assert str(error)

    flags = [str(folder / "corpus"), f"-dict={folder}/words", "-timeout=20"]
    # Atheris never frees the result of a comparison, and the masks' reader compares whole arrays.
    # So it gets more memory in all. The limit on one allocation is the same for all readers.
    flags += [f"-rss_limit_mb={12000 if target == 'mask.png' else 3000}", "-malloc_limit_mb=3000"]
    atheris.Setup([sys.argv[0], *flags, *options], try_one)
    atheris.Fuzz()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], sys.argv[2:], Path(scratch))
