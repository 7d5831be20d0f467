"""A classifier's data: a folder for each class, and TF-slim's records."""

import io

import pytest
import tensorflow as tf
from PIL import Image

from hvd_detect.config.schema import DataConfig
from hvd_detect.data.conversion import convert
from hvd_detect.data.dataset import load_dataset
from hvd_detect.errors import InputError
from hvd_detect.models.registry import SPECS
from tests.data import formats
from tests.sample_data import SHARED, needs_shared, write_class_folders, write_image


def load(path, type="classifier"):
    return load_dataset(DataConfig(path=str(path), holdout=0), SPECS[type].targets)


def class_of_each(split):
    return [split.classes[example.labels.item()] for example in split.examples]


def write_slim(file, labels):
    Image.new("RGB", (12, 9)).save(encoded := io.BytesIO(), "JPEG")
    with tf.io.TFRecordWriter(str(file)) as writer:
        for label in labels:
            example = tf.train.Example()
            example.features.feature["image/encoded"].bytes_list.value.append(encoded.getvalue())
            example.features.feature["image/class/label"].int64_list.value.append(label)
            writer.write(example.SerializeToString())


def test_folders_are_classes_matched_by_name_without_their_litter(tmp_path, capsys):
    write_class_folders(tmp_path / "train", 4)
    for name in ("val/dog/a.JPG", "train/dog/more/0.png", "train/stray.png", "train/cat/._1.png"):
        write_image(tmp_path / name, (9, 12), seed=1)
    (tmp_path / "train" / "cat" / "Thumbs.db").write_text("")
    data = load(tmp_path)
    assert class_of_each(data.train) == ["cat"] * 2 + ["dog"] * 3
    assert class_of_each(data.val) == ["dog"] and data.val.classes == ("cat", "dog")
    assert "stray.png" in capsys.readouterr().err
    (tmp_path / "train" / "cat" / "page.jpg").write_text("<html>")
    with pytest.raises(InputError, match=r"page\.jpg: is not an image"):
        load(tmp_path)


def test_a_class_may_be_called_train(tmp_path):
    for split in ("train", "val"):
        for seed, name in enumerate(("bus", "train")):
            write_image(tmp_path / split / name / "a.png", (9, 12), seed=seed + len(split))
    data = load(tmp_path)
    assert class_of_each(data.train) == class_of_each(data.val) == ["bus", "train"]


@pytest.mark.parametrize("text", ["0:daisy\n1:rose: red\n", "\ufeff1 : rose: red\r\n\r\n0:daisy"])
def test_slims_records_take_their_names_from_labels_txt(tmp_path, text):
    for shard, labels in enumerate([(0, 1), (1,)]):
        write_slim(tmp_path / f"flowers_train_{shard:05d}-of-00002.tfrecord", labels)
    write_slim(tmp_path / "flowers_validation_00000-of-00001.tfrecord", [0])
    formats.written(tmp_path / "labels.txt", text)
    data = load(tmp_path)
    assert class_of_each(data.train) == ["daisy", "rose: red", "rose: red"]
    assert class_of_each(data.val) == ["daisy"]
    for wrong, message in [
        ("daisy\nrose", "line 1: is not a number"),
        ("1:rose", "class 0 is not"),
    ]:
        formats.written(tmp_path / "labels.txt", wrong)
        with pytest.raises(InputError, match=message):
            load(tmp_path)


def test_data_of_the_other_kind_is_refused_with_the_config_that_suits_it(tmp_path):
    write_class_folders(tmp_path / "classes", 4)
    formats.voc(tmp_path / "boxes")
    with pytest.raises(InputError, match="--config classifier_r18_small"):
        load(tmp_path / "classes", "ssd")
    with pytest.raises(InputError, match="--config auto_small"):
        load(tmp_path / "boxes")
    with pytest.raises(InputError, match="Only boxes are converted"):
        convert(DataConfig(path=str(tmp_path / "classes")), "coco", tmp_path / "out")


@pytest.mark.parametrize("folders", [("train", "valid"), ("train/images", "val/images")])
def test_a_set_without_its_annotations_is_not_taken_for_classes(tmp_path, folders):
    for folder in folders:
        write_image(tmp_path / folder / "a.png", (9, 12))
    with pytest.raises(InputError, match="no annotations found"):
        load(tmp_path)


@needs_shared
def test_the_flowers_load():
    data = load(SHARED / "flowers")
    assert (len(data.train.examples), len(data.val.examples), len(data.val.classes)) == (
        800,
        200,
        5,
    )
