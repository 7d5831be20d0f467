"""Labels are found wherever they lie, and what is not used is counted."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from hvd_detect.config.schema import DataConfig
from hvd_detect.data.checks.faults import find_problems
from hvd_detect.data.dataset import DataState, load_dataset
from hvd_detect.data.formats.builder import SplitBuilder
from hvd_detect.data.images import load_picture
from hvd_detect.errors import InputError
from tests.data import formats
from tests.data import tool_exports as tools
from tests.data.formats import OBJECTS, SIZE, WRITERS, assert_clean, look, replace_in, written
from tests.data.test_images import exif
from tests.data.test_tool_exports import messages
from tests.sample_data import write_class_folders, write_image, write_json, write_voc


def ids(path, **settings):
    found = look(path, **settings)
    assert found.errors == []
    return {name: "".join(split.examples.ids) for name, split in found.splits.items()}


def load(path, targets="boxes", past=None, **settings):
    return load_dataset(DataConfig(path=str(path), **settings), targets, past=past)


def voc_in(root, places):
    """places: for each image, the folders of its XML and of itself."""
    for (name, objects), (labels, images) in zip(OBJECTS.items(), places, strict=True):
        write_voc(root / labels / f"{name}.xml", SIZE, objects)
        write_image(root / images / f"{name}.jpg", SIZE, objects)


@pytest.mark.parametrize(
    ("places", "expected"),
    [
        ([("annots", "images")] * 3, {"train": "abc"}),
        ([("annotations", "imgs/all")] * 3, {"train": "abc"}),
        ([("VOCdevkit/VOC2012/Annotations", "VOCdevkit/VOC2012/JPEGImages")] * 3, {"train": "abc"}),
        ([("cat", "cat"), ("dog", "dog"), ("dog/more", "dog/more")], {"train": "abc"}),
        (
            [("train/xml", "train/img")] * 2 + [("valid/xml", "valid/img")],
            {"train": "ab", "val": "c"},
        ),
        ([("xml", "images/train")] * 2 + [("xml", "images/test")], {"train": "ab", "test": "c"}),
        ([("images/train",) * 2] * 2 + [("images/val",) * 2], {"train": "ab", "val": "c"}),
    ],
)
def test_voc_is_found_in_folders_of_any_names(places, expected, tmp_path):
    voc_in(tmp_path, places)
    assert ids(tmp_path) == expected and "left out" not in messages(look(tmp_path))


@pytest.mark.parametrize("format", WRITERS)
def test_each_format_is_found_further_down_but_two_sets_are_not_mixed(format, tmp_path):
    WRITERS[format](tmp_path / "export" / "pets")
    assert assert_clean(tmp_path).problems == []
    if format != "voc":
        WRITERS[format](tmp_path / "export" / "others")
        assert "each hold a dataset" in messages(look(tmp_path))


def test_frames_of_one_name_in_many_folders_keep_their_own_labels(tmp_path):
    for number, (name, objects) in enumerate(OBJECTS.items()):
        write_voc(tmp_path / "labels" / f"video{number}" / "frame.xml", SIZE, objects)
        write_image(tmp_path / "frames" / f"video{number}" / "frame.jpg", SIZE, OBJECTS[name])
    examples = assert_clean(tmp_path).splits["train"].examples
    assert [each.image.parent.name for each in examples] == ["video0", "video1", "video2"]


def test_lists_divide_a_set_in_any_format(tmp_path):
    tools.kitti(tmp_path / "kitti")
    written(tmp_path / "kitti" / "ImageSets" / "train.txt", "a\nc\n")
    written(tmp_path / "kitti" / "ImageSets" / "val.txt", "b\n")
    tools.cvat_yolo(tmp_path / "darknet")
    written(tmp_path / "darknet" / "train.txt", "C:\\x\\a.jpg\nc.jpg\n")
    written(tmp_path / "darknet" / "test.txt", "/home/x/b.jpg\n")
    voc_in(tmp_path / "vott", [("Annotations", "JPEGImages")] * 3)
    lists = {"cat_train": "a.jpg 1\nc.jpg 1", "dog_train": "a.jpg 1\nc.jpg -1"}
    for name, text in (lists | {"cat_val": "b.jpg -1", "dog_val": "b.jpg 1\nc.jpg -1"}).items():
        written(tmp_path / "vott" / "ImageSets" / "Main" / f"{name}.txt", text)
    for folder in tmp_path.iterdir():
        assert ids(folder) == {"train": "ac", "val": "b"}
    assert ids(tmp_path / "kitti" / "ImageSets" / "val.txt") == {"train": "b"}
    written(tmp_path / "kitti" / "ImageSets" / "val.txt", "b\nd\n")
    assert "val.txt, line 2: d is missing" in messages(look(tmp_path / "kitti"))


def test_a_lone_test_file_is_trained_on_only_if_nothing_else_is_there(tmp_path):
    formats.record(tmp_path, name="test.record", chosen="c")
    assert "is named as a test split" in messages(look(tmp_path))
    formats.images(tmp_path / "images" / "train")
    assert "is a test split, and the labels of" in str(look(tmp_path).errors[0])
    formats.voc(tmp_path / "images" / "train")
    assert "test.record: looks like labels" in messages(assert_clean(tmp_path))


def test_of_two_readings_both_are_named_and_a_key_chooses(tmp_path):
    formats.voc(tmp_path)
    formats.csv(tmp_path)
    assert "read as voc, but has labels as csv too. To read those, set data.format=csv" in messages(
        look(tmp_path)
    )
    assert assert_clean(tmp_path, format="csv").format == "csv"
    assert "has no labels of data.format=kitti" in str(look(tmp_path, format="kitti").errors[0])


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("cat/0.txt", "cat 10 10 30 30"),
        ("via_project.json", '{"0.png": {"regions": []}}'),
        ("cat/0-asset.json", '{"regions": [{"boundingBox": {}}]}'),
        ("labels.csv", "image,x,y,w,h\n0.png,1,2,3,4"),
        ("split/faces_bbx_gt.txt", "cat/0.png\n1\n449 330 122 149 0 0"),
    ],
)
def test_labels_that_are_not_understood_do_not_make_a_classifiers_set(file, text, tmp_path):
    write_class_folders(tmp_path, 4)
    written(tmp_path / "cat" / "2.txt", "A cat of 3 years.")
    assert look(tmp_path).format == "folders"
    written(tmp_path / file, text)
    assert f"{file} looks like labels" in str(look(tmp_path).errors[0])
    assert look(tmp_path, format="folders").errors == []
    assert load(tmp_path, "classes").train.whole_images


def test_what_is_left_out_is_counted_by_check_data_and_by_train(tmp_path, capsys):
    formats.csv(tmp_path)
    for name in ("d.jpg", "e.png", "more/f.jpg"):
        write_image(tmp_path / name, SIZE)
    written(tmp_path / "g.HEIC", "")
    written(tmp_path / "more" / "f.txt", "1 2 3 4")
    (tmp_path / "more" / "back").symlink_to(tmp_path)
    text = messages(look(tmp_path))
    assert all(
        x in text for x in ("d.jpg: is left out, like 1 more", "g.HEIC", "f.txt", "back: is a link")
    )
    load(tmp_path)
    printed = capsys.readouterr().err
    assert "3 images that no annotation names" in printed and "1 file of labels left out" in printed
    assert "1 image of a type that cannot be decoded" in printed and "1 folder left out" in printed


def test_the_images_of_a_test_split_are_not_left_out(tmp_path, capsys):
    voc_in(tmp_path, [("Annotations", "JPEGImages")] * 3)
    for split, name in zip(("train", "val", "test"), "abc", strict=True):
        written(tmp_path / "ImageSets" / "Main" / f"{split}.txt", name)
    load(tmp_path)
    assert "left out" not in capsys.readouterr().err


def test_linked_folders_are_followed_and_loops_end(tmp_path):
    images = formats.yolo(tmp_path / "yolo").parents[2] / "images" / "train"
    for name in ("one", "two"):
        (images / name).symlink_to(images)
    assert "one: is a link that leads back" in messages(assert_clean(tmp_path / "yolo"))
    write_class_folders(tmp_path / "classes", 4)
    write_image(tmp_path / "elsewhere" / "9.png", SIZE)
    (tmp_path / "classes" / "cat" / "more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "classes" / "up").symlink_to(tmp_path)
    assert look(tmp_path / "classes").counts()["train"]["classes"] == {"cat": 3, "dog": 2}


@pytest.mark.parametrize("suffix", [".avif", ".jp2", ".ppm", ".tga"])
def test_what_pillow_decodes_is_an_image(suffix, tmp_path):
    tools.labelimg_yolo(tmp_path)
    Image.open(tmp_path / "a.jpg").save(tmp_path / f"a{suffix}")
    (tmp_path / "a.jpg").unlink()
    assert (
        load_picture(assert_clean(tmp_path).splits["train"].examples[0]).getpixel((40, 40))[0] > 230
    )


def test_what_will_not_be_learnt_is_said(tmp_path):
    content = json.loads((file := formats.coco(tmp_path / "coco")).read_text())
    for entry in content["annotations"]:
        entry["iscrowd"] = entry["category_id"] // 90
    content["images"].append(content["images"][0] | {"id": "again"})
    content["annotations"].append(content["annotations"][0])
    text = messages(look(write_json(file, content)))
    assert (
        'each "dog" is a crowd' in text and "as a and again" in text and "box, and is kept" in text
    )
    assert not load(file, crowds="learn", holdout=0).train.examples.objects.crowd.any()
    labels = formats.yolo(tmp_path / "yolo")
    written(labels, labels.read_text() * 2)
    assert "a.txt, line 3: repeats an earlier box" in messages(assert_clean(tmp_path / "yolo"))


def test_a_parent_without_boxes_is_a_class_only_of_a_run_that_had_it(tmp_path):
    content = json.loads((file := formats.coco(tmp_path)).read_text())
    content["categories"] = [x | {"supercategory": "pets"} for x in content["categories"]]
    content["categories"] += [{"id": 5, "name": "pets"}, {"id": 99, "name": "bird"}]
    write_json(file, content)
    assert look(tmp_path).classes == load(tmp_path).train.classes == ("cat", "dog", "bird")
    train = load(tmp_path, past=DataState(had := ("cat", "pets", "dog", "bird"))).train
    assert (train.classes, train.label_of_id["5"]) == (had, 1)


def test_exif_is_decided_for_the_whole_set_and_a_key_overrides_that(tmp_path):
    def tag(path, orientation):
        Image.open(path).save(path, exif=exif(orientation), quality=95)

    def is_on_its_object(**settings):
        example = look(tmp_path, **settings).splits["train"].examples[0]
        trained_on = load(tmp_path, **settings).train.examples[0]
        assert trained_on.as_stored == example.as_stored
        return load_picture(example).getpixel((15, 25))[0] > 230

    for split in ("train", "val"):
        formats.voc(tmp_path / split)
    tag(tmp_path / "train" / "a.jpg", 3)
    assert not is_on_its_object() and is_on_its_object(exif="ignore")
    tag(tmp_path / "val" / "b.jpg", 6)
    assert is_on_its_object() and not is_on_its_object(exif="apply")
    assert "val/b.jpg was labelled without its EXIF rotation" in messages(look(tmp_path))
    formats.yolo(tmp_path / "yolo")
    tag(tmp_path / "yolo" / "images" / "train" / "a.jpg", 6)
    assert_clean(tmp_path / "yolo", exif="ignore")


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [
        ({"size": SIZE, "counts": [0.5, 19199, 0.5]}, "whole numbers"),
        ({"size": SIZE, "counts": [[19200]]}, "whole numbers"),
        ({"size": SIZE, "counts": "o" * 40 + "0"}, "not in COCO's code"),
        ([[10, 20, 70, 20, 70, 60], [0, 0, 9, 0, 9, -1e8]], "reaches 1e+08"),
        ([[0, 0, 1500, 1500] * 1000], "longer than the limit"),
    ],
)
def test_a_mask_that_would_hang_the_scorer_is_refused(segmentation, message, tmp_path):
    file = formats.coco(tmp_path)
    written(
        file,
        file.read_text().replace(
            '"bbox"', f'"segmentation": {json.dumps(segmentation)}, "bbox"', 1
        ),
    )
    assert message in messages(found := look(tmp_path))
    assert found.splits["train"].examples[0].outlines() == [None, None]
    with pytest.raises(InputError, match="annotation 1"):
        load(tmp_path, "masks")


def test_a_slip_is_found_among_thousands_of_classes_by_few_comparisons(monkeypatch):
    random, builder, compared = np.random.default_rng(0), SplitBuilder("set"), []
    names = ["".join(random.choice(list("abcdefghij"), 9)) for _ in range(2000)]
    names.append(names[0][:4] + names[0][5:])
    builder.add_image("a", formats.png(np.zeros((99, 99), np.uint8)), (99, 99))
    for label in range(len(names)):
        for n in range(20 if label < 1000 else 1):
            builder.add_box(0, 0, (0, 0, 9 + n, 9), label)
    split = builder.finish(names, {}, lambda *_: ("", ""))
    monkeypatch.setattr("difflib.SequenceMatcher.set_seq1", _counted(compared))
    found = [x.message for x in find_problems({"train": split}, thorough=False)]
    assert (
        any(f'"{names[-1]}" has only 1' in x and names[0] in x for x in found)
        and len(compared) < 100
    )


def _counted(calls):
    from difflib import SequenceMatcher

    return lambda self, a, set_seq1=SequenceMatcher.set_seq1: (calls.append(a), set_seq1(self, a))


def test_darknets_own_files_do_not_name_a_users_classes(tmp_path):
    tools.cvat_yolo(tmp_path)
    written(tmp_path / "coco.data", "train = /home/x/trainvalno5k.txt\nnames = data/coco.names")
    written(tmp_path / "coco.names", "person\nbicycle")
    assert_clean(tmp_path)
    replace_in(tmp_path / "coco.data", "trainvalno5k", "train")
    assert "both describe a set" in messages(look(tmp_path))
    assert_clean(tmp_path / "obj.data")


def test_a_label_whose_frame_is_gone_does_not_take_another_videos(tmp_path):
    for video in ("v1", "v2"):
        formats.images(tmp_path / "images" / video)
        tools.lines(tmp_path / "labels" / video, tools.yolo_line)
    (tmp_path / "labels" / "v1" / "a.txt").unlink()
    (tmp_path / "images" / "v2" / "a.jpg").unlink()
    found = look(tmp_path)
    assert sorted(found.splits["train"].examples.object_counts) == [0, 1, 1, 1, 1]
    assert "v2/a.txt: looks like labels" in messages(found)


def test_a_list_means_the_image_in_the_folder_that_it_gives(tmp_path):
    tools.kitti(tmp_path / "kitti")
    formats.images(tmp_path / "kitti" / "testing" / "image_2")
    for split, names in {"train": "a\nc", "val": "b", "test": "a\nb\nc"}.items():
        written(tmp_path / "kitti" / "ImageSets" / f"{split}.txt", names)
    assert ids(tmp_path / "kitti") == {"train": "ac", "val": "b"}
    tools.labelimg_yolo(tmp_path / "yolo" / "pos")
    formats.images(tmp_path / "yolo" / "neg")
    written(tmp_path / "yolo" / "train_list.txt", "pos/a.jpg\nneg/b.jpg")
    assert look(tmp_path / "yolo").splits["train"].examples.object_counts.tolist() == [2, 0]


def test_a_photograph_that_was_downloaded_for_two_classes_is_one(tmp_path):
    first, second = tools.oid_toolkit(tmp_path).read_text().splitlines()
    classes = tmp_path / "Dataset" / "train"
    written(classes / "Cat_Dog" / "Label" / "a.txt", first)
    written(classes / "Dog" / "Label" / "a.txt", second)
    shutil.copy(classes / "Cat_Dog" / "a.jpg", classes / "Dog")
    assert assert_clean(tmp_path).problems == []


def test_predictions_and_a_stray_file_are_not_taken_for_the_labels(tmp_path):
    tools.label_studio_yolo(tmp_path)
    tools.labelimg_yolo(tmp_path / "runs" / "detect" / "exp")
    write_voc(tmp_path / "labels" / "b.xml", SIZE, OBJECTS["a"])
    assert "b.xml: looks like labels" in messages(assert_clean(tmp_path))
