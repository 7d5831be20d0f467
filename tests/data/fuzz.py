"""Coverage-guided fuzzing of one reader: anything but a result or an InputError is a bug.

pip install atheris
python -m tests.data.fuzz csv -max_total_time=600

A reader is voc, coco, csv, yolo, tfrecord, data.yaml, label_map, config, results, classes.txt,
obj.data, tfds_record or a function of tool_exports.py.
"""

import base64
import sys
import tempfile
import warnings
from pathlib import Path

import atheris
import numpy as np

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

    flags = [str(folder / "corpus"), f"-dict={folder}/words", "-timeout=20", "-rss_limit_mb=3000"]
    atheris.Setup([sys.argv[0], *flags, *options], try_one)
    atheris.Fuzz()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], sys.argv[2:], Path(scratch))
