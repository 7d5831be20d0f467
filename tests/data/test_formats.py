"""Every format gives the same examples, however its files were saved or laid out."""

import codecs
import shutil
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from hvd_detect.config.schema import DataFormat
from hvd_detect.data.files import record_files
from hvd_detect.data.files.text_files import parse_number
from hvd_detect.data.formats import records as record_reader
from hvd_detect.data.formats.label_map import label_map_text, read_label_map
from hvd_detect.data.formats.layouts import FORMATS, find_splits
from tests.data import formats
from tests.data.formats import OBJECTS, SIZE, WRITERS, assert_clean, contents, look, replace_in
from tests.sample_data import SHARED, needs_shared

SAVINGS = {
    "as it is": lambda text: text.encode(),
    "CRLF and a BOM": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "empty and padded lines": lambda text: ("\n" + text.replace("\n", " \n\n")).encode(),
    "no last line end": lambda text: text.rstrip().encode(),
}


def test_data_format_can_name_each_format_and_no_other():
    assert set(get_args(DataFormat)) == {"auto", *(format.name for format in FORMATS)}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("format", WRITERS)
def test_each_format_is_found_and_read_however_it_was_saved(format, saving, tmp_path):
    file = WRITERS[format](folder := tmp_path / "a [set]")
    file.write_bytes(SAVINGS[saving](file.read_text()))
    for litter in (f"._{file.name}", ".DS_Store", "notes.json", "scores.csv"):
        (file.parent / litter).write_bytes(b"\0\5\x16\7")
    found = assert_clean(folder)
    assert (found.format, found.classes, found.problems) == (format, ("cat", "dog"), [])


@pytest.mark.parametrize("format", WRITERS)
def test_utf_16_is_read_or_named(format, tmp_path):
    file = WRITERS[format](tmp_path)
    file.write_bytes(file.read_text().encode("utf-16"))
    if format in ("voc", "coco"):
        assert_clean(tmp_path)
    else:
        assert "Save the file as UTF-8" in look(tmp_path).errors[0].message


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("lines_before", [3, 5000])
@pytest.mark.parametrize("format", ["csv", "yolo"])
def test_the_line_that_is_not_utf_8_is_named(format, lines_before, line_end, tmp_path):
    file = WRITERS[format](tmp_path)
    first, second, *_ = file.read_text().splitlines()
    text = line_end.join([first, *[second] * (lines_before - 1), "café", second])
    file.write_bytes(codecs.BOM_UTF8 + text.encode("cp1252"))
    error = look(tmp_path).errors[0]
    assert (error.file, error.place) == (str(file), f"line {lines_before + 1}")
    assert "Save the file as UTF-8" in error.message


@pytest.mark.parametrize(
    ("format", "changes"),
    [
        (
            "csv",
            [
                (",", ";"),
                ("filename", "Labels; 2024\n\nFile Name"),
                ("xmin", "XMin"),
                (";10;", ";10,0;"),
            ],
        ),
        ("csv", [(",", "\t"), ("\nb", "\n\t\t\t\t\t\t\t\nb")]),
        ("csv", [(",", ", "), ("a.jpg", r'"C:\Users\me\A.JPG"'), ("160, 120", ", ")]),
        ("voc", [("xmin", "XMin"), ("object", "Object"), (">20<", "> 20,0 <")]),
        ("voc", [("<annotation>", '<annotation xmlns="urn:x">')]),
        ("yolo", [(" ", "\t"), (".", ",")]),
        ("yolo", [(" ", ", "), ("\n1", "\n1.0")]),
        ("coco", [('"b.jpg"', r'"D:\\old\\B.JPG"'), ("160", '"160"')]),
        ("tfrecord", [("'", '"'), ("item {", "# a class\nitem: {"), ("id: 1", "id:1,")]),
        ("tfrecord", [("name: 'cat'", "name: '/m/01' display_name: 'cat'")]),
    ],
)
def test_a_file_as_people_type_it_gives_the_clean_result(format, changes, tmp_path):
    file = WRITERS[format](tmp_path)
    for old, new in changes:
        replace_in(file, old, new)
    assert_clean(tmp_path)


@pytest.mark.parametrize(
    ("format", "old", "new", "message"),
    [
        ("csv", "ymax", "bottom", "has no column named ymax"),
        ("csv", "cat,10,", "cat,10,5,", "line 2: has more cells than the header"),
        ("csv", "160,120,dog,90", "320,240,dog,90", "line 3: an earlier row gives this image as"),
        ("csv", "b.jpg,160", "b.jpg,1.600", "line 4: width must be whole pixels"),
        ("csv", "dog,30", '"dog,30', "Check its quotes"),
        ("csv", "c.jpg", "d.jpg", "d.jpg: is missing"),
        ("yolo", "\n1 ", "\n2 ", "a.txt, line 2: class 2 is not among the 2 names"),
        ("yolo", "\n1 ", "\n1 0.9 ", "a.txt, line 2: has 6 numbers"),
        ("yolo", "0.750000", "120", "a.txt, line 2: 120 looks like pixels"),
        ("tfrecord", "'dog'", "'dgo'", 'record 1 (a.jpg): class "dog" is not in'),
        ("tfrecord", "id: 2", "id: 1", "id 1 has two names"),
        ("tfrecord", "id: 1", "id: 0", "item 1: needs a name, and an id from 1"),
        ("tfrecord", "'dog'", "\u2018dog\u2019", "label_map.pbtxt, line 7: is not a label map"),
        ("coco", '"category_id": 90', '"category_id": 7', "annotation 2: category 7 is not listed"),
        ("coco", '"width": 160', '"width": 1e9', "above the limit of 178 megapixels"),
        ("coco", '"images"', '"x": ' + "[" * 10**5 + '"images"', "nested beyond the limit"),
        ("voc", "<size>", "<a>" * 99 + "</a>" * 99 + "<size>", "nested beyond the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_ambiguous_is_named_with_its_place(format, old, new, message, tmp_path):
    replace_in(WRITERS[format](tmp_path), old, new)
    assert message in str(look(tmp_path).errors[0])


@given(st.floats(-1e6, 1e6), st.sampled_from(["{!r}", " {:.17e} "]), st.sampled_from(".,"))
def test_a_number_is_read_exactly_or_refused_as_ambiguous(value, form, point):
    text = form.format(value).replace(".", point)
    try:
        assert parse_number(text, "x") == value
    except ValueError as error:
        assert "may be" in str(error) and point == "," and len(text.partition(",")[2]) == 3


@given(st.sets(st.text(min_size=1).map(str.strip).filter(bool), min_size=1, max_size=4))
def test_any_name_survives_a_label_map(tmp_path_factory, names):
    text = label_map_text(dict(enumerate(sorted(names), 1)))
    path = formats.written(tmp_path_factory.getbasetemp() / "names" / "map.pbtxt", text)
    assert read_label_map(str(path)).classes == tuple(sorted(names))


@pytest.mark.parametrize(
    "description",
    [
        "train: /home/them/set/images/train\nnames: {0: cat, 1: dog}",
        "path: ../elsewhere\ntrain: ..\\images\\train\nval:\nnames:\n- cat\n- dog",
        "train: list.txt\nnames: ['cat', dog]\nroboflow: {a: &a [1, 2], b: [*a, *a]}",
    ],
)
def test_a_yolo_set_is_found_wherever_its_description_says_it_was(description, tmp_path):
    formats.yolo(tmp_path)
    formats.written(tmp_path / "list.txt", "".join(f"./images/train/{n}.jpg\n" for n in OBJECTS))
    assert_clean(formats.written(tmp_path / "data.yaml", description))


def test_yaml_aliases_are_not_expanded(tmp_path):
    lines = [f"l{n + 1}: &l{n + 1} [{f'*l{n}, ' * 9}*l{n}]" for n in range(30)]
    text = "\n".join(["l0: &l0 [x]", *lines, "train: images", "names: *l30"])
    assert "a plain word" in look(formats.written(tmp_path / "data.yaml", text)).errors[0].message


def test_a_yolo_polygon_gives_a_box_and_a_mask(tmp_path):
    formats.written(formats.yolo(tmp_path), "1 0.25 0.5 0.75 0.5 0.25 1\n")
    example = look(tmp_path).splits["train"].examples[0]
    assert (example.boxes.tolist(), example.areas.tolist()) == ([[40, 60, 120, 120]], [2400])
    assert example.outlines()[0][0].tolist() == [40, 60, 120, 60, 40, 120]


@pytest.mark.parametrize("lacking", ["object/class/text", "object/class/label", "height"])
@pytest.mark.parametrize("packed", [False, True])
def test_records_need_only_text_or_numbers(lacking, packed, tmp_path):
    formats.record(tmp_path, lambda *_: {lacking: []})
    if packed:
        formats.gzipped(tmp_path / "train.record")
    assert assert_clean(tmp_path / "train.record").problems == []


@pytest.mark.parametrize("path", ["", "train.record@2", "train.record-*"])
def test_shards_are_one_split(path, tmp_path):
    for shard, chosen in enumerate(["ab", "c"]):
        formats.record(tmp_path, name=f"train.record-0000{shard}-of-00002", chosen=chosen)
    assert_clean(tmp_path / path)
    (tmp_path / "train.record-00000-of-00002").unlink()
    assert ("number 0 is missing" in str(look(tmp_path / path).errors)) == ("*" not in path)


def test_records_are_read_through_gfile(tmp_path):
    formats.record(tmp_path)
    for file in tmp_path.iterdir():
        tf.io.gfile.copy(file, f"ram://bucket/{file.name}")
    assert_clean("ram://bucket/train.record")
    # Each opening of a file in a bucket would fetch 64 MB.
    local = record_files.local_file("ram://bucket/train.record", False)
    assert Path(local).read_bytes() == (tmp_path / "train.record").read_bytes()
    assert "Copy the files" in look("nowhere://bucket/train.record").errors[0].message


@pytest.mark.parametrize("form", ["png", "floats"])
def test_masks_in_records_are_read_in_both_forms(form, tmp_path):
    def whole_masks(image):
        masks = np.zeros((len(OBJECTS[image]), *SIZE), np.uint8)
        for mask, (_, (x0, y0, x1, y1)) in zip(masks, OBJECTS[image], strict=True):
            mask[y0:y1, x0 : x1 - 5] = 1
        return masks

    def add(image, _):
        masks = whole_masks(image)
        stored = [*map(formats.png, masks * 7)] if form == "png" else (masks.ravel() / 1).tolist()
        return {"object/mask": stored}

    formats.record(tmp_path, add)
    found = assert_clean(tmp_path).splits["train"].examples[0].outlines()
    assert (np.array([*map(coco_mask.decode, found)]) == whole_masks("a")).all()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-99], "cut short"),
        (lambda data: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:], "checksum is wrong"),
        (lambda data: b"<html>" + data, "is no TFRecord"),
    ],
)
def test_a_damaged_record_file_is_named(damage, message, packed, tmp_path):
    formats.record(tmp_path)
    (path := tmp_path / "train.record").write_bytes(damage(path.read_bytes()))
    if packed:
        formats.gzipped(path)
    (error,) = look(tmp_path).errors
    assert error.file == str(path) and message in error.message
    assert error.place == ("record 1" if "TFRecord" in message else "record 3")


def test_an_index_is_kept_until_its_files_change(tmp_path, monkeypatch):
    label_map = formats.record(tmp_path)
    before = sorted(tmp_path.iterdir())
    assert_clean(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(record_reader, "scan_records", None)
        assert_clean(tmp_path)
    assert sorted(tmp_path.iterdir()) == before
    replace_in(label_map, "name: 'cat'", "name: 'cat' display_name: 'kitten'")
    assert look(tmp_path).classes == ("kitten", "dog")
    formats.record(tmp_path, chosen="ab")
    assert len(look(tmp_path).splits["train"].examples) == 2


@pytest.mark.parametrize(("cat", "ids"), [(7, {"7": 0, "3": 1}), (3, {"1": 0, "2": 1})])
def test_without_a_label_map_the_records_own_ids_are_kept_if_each_class_has_one(tmp_path, cat, ids):
    def renumber(_, given):
        return {"object/class/label": [[cat, 3][n - 1] for n in given["object/class/label"]]}

    formats.record(tmp_path, renumber).unlink()
    assert look(tmp_path).splits["train"].label_of_id == ids


def test_a_tutorials_folder_gives_train_and_test(tmp_path):
    formats.record(tmp_path / "annotations")
    shutil.copy(tmp_path / "annotations" / "train.record", tmp_path / "annotations" / "test.record")
    assert list(assert_clean(tmp_path).splits) == ["train", "test"]


@needs_shared
def test_the_raccoons_are_the_same_as_xml_csv_and_records():
    def by_name(path):
        split = find_splits(str(SHARED / "raccoon" / path))["train"].read()
        names = (id.removesuffix(".jpg") for id in split.examples.ids)
        return dict(zip(names, contents(split), strict=True))

    xml, table, records = map(by_name, ("annotations", "test_labels.csv", "test.record"))
    assert len(table) == 40 and table == records == {name: xml[name] for name in table}


def test_two_names_that_lead_to_one_image_are_refused(tmp_path):
    path = formats.csv(tmp_path)
    replace_in(path, "c.jpg", "day2/b.jpg")
    assert '"b.jpg" and "day2/b.jpg" both lead to' in look(tmp_path).errors[0].message
    (tmp_path / "day2").mkdir()
    (tmp_path / "c.jpg").rename(tmp_path / "day2" / "b.jpg")
    replace_in(path, "day2/", "C:/data/day2/")
    assert_clean(tmp_path)


def test_a_stale_name_does_not_lead_to_another_files_image(tmp_path):
    replace_in(formats.voc(tmp_path), "a.png", "b.jpg")
    (tmp_path / "a.jpg").unlink()
    assert "no image named a" in look(tmp_path).errors[0].message


def test_a_sets_own_images_come_before_those_above_it(tmp_path):
    formats.images(tmp_path)
    formats.csv(tmp_path / "set" / "images").rename(tmp_path / "set" / "labels.csv")
    assert look(tmp_path / "set").splits["train"].examples[0].image.parent.name == "images"


def test_no_annotation_file_is_passed_over_in_silence(tmp_path):
    path = formats.coco(tmp_path)
    for name in ("eval", "batch2"):
        shutil.copy(path, tmp_path / f"{name}.json")
    path.rename(tmp_path / "trainval.json")
    found = assert_clean(tmp_path)
    assert list(found.splits) == ["train", "val"]
    assert "batch2.json: is not used" in str(found.problems[0])


def test_a_yolo_export_with_capitals_strays_and_no_test_split_loads(tmp_path):
    formats.yolo(tmp_path)
    (tmp_path / "labels").rename(tmp_path / "Labels")
    replace_in(tmp_path / "data.yaml", "nc:", "test: ../test/pictures\nnc:")
    formats.written(tmp_path / "predictions.json", "[" + "1, " * 10**6 + "1]")
    assert_clean(tmp_path)


def test_a_polygon_in_fractions_is_pointed_out(tmp_path):
    replace_in(formats.coco(tmp_path), '"bbox"', '"segmentation": [[0, 0, 0.5, 0, 0, 0.5]], "bbox"')
    assert "nowhere near its box" in assert_clean(tmp_path).problems[0].message
