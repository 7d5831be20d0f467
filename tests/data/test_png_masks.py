"""PNG masks give objects only where it is clear that their values are objects."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from hvd_detect.data.files.mask_pictures import read_mask
from tests.data import formats
from tests.data import tool_exports as tools
from tests.data.formats import OBJECTS, SIZE, assert_clean, contents, look, written
from tests.data.test_layouts import ids
from tests.data.test_tool_exports import drawn, first_example
from tests.sample_data import write_image

BOXES = [[10, 20, 70, 60], [90, 50, 150, 110], [0, 100, 9, 120]]


def masked(folder, values_by_image, pattern="PedMasks/{}_mask.png", dtype=np.uint8):
    formats.images(folder / "photos")
    for image, values in zip(OBJECTS, values_by_image, strict=True):
        tools.mask_file(folder / pattern.format(image), BOXES[: len(values)], values, dtype)


def boxes_by_image(found):
    assert found.errors == []
    return [[box for _, box in objects] for objects in contents(found.splits["train"])]


@pytest.mark.parametrize("pattern", ["PedMasks/{}_mask.png", "gt/{}.png", "photos/mask_{}.png"])
def test_values_that_count_up_in_each_image_are_objects(pattern, tmp_path):
    masked(tmp_path, [[1], [1, 2], [1, 2, 3]], pattern)
    found = look(tmp_path)
    assert boxes_by_image(found) == [BOXES[:1], BOXES[:2], BOXES] and found.classes == ("object",)


@pytest.mark.parametrize("values", [[[1], [1, 2], [1]], [[2], [1, 3], [1, 2, 3]], [[255]] * 3])
def test_values_that_may_be_classes_are_refused_until_a_setting_says(values, tmp_path):
    masked(tmp_path, values)
    assert "may be classes or objects" in str(look(tmp_path).errors[0])
    assert boxes_by_image(look(tmp_path, format="masks")) == [BOXES[: len(x)] for x in values]
    written(tmp_path / "classes.txt", "cat\ndog\nbird\n")
    assert "cannot give both" in str(look(tmp_path, format="masks").errors[0])


def test_a_folders_name_or_a_lone_class_shows_that_values_are_objects(tmp_path):
    masked(tmp_path / "named", [[300, 7000]] * 3, "instances/{}.png", np.uint16)
    masked(tmp_path / "listed", [[4, 9]] * 3)
    written(tmp_path / "listed" / "classes.txt", "background\ncell\n")
    for folder in tmp_path.iterdir():
        assert boxes_by_image(look(folder)) == [BOXES[:2]] * 3
    assert look(tmp_path / "listed").classes == ("cell",)


@pytest.mark.parametrize("pattern", ["{0}/masks/{1}.png", "masks/{0}/{1}.png"])
def test_each_object_may_have_a_file_of_its_own(pattern, tmp_path):
    for image in ("1", "2"):
        write_image(tmp_path / image / "images" / f"{image}.png", SIZE)
        for number, box in enumerate(BOXES):
            tools.mask_file(tmp_path / pattern.format(image, number), [box], [255])
    assert boxes_by_image(look(tmp_path)) == [BOXES] * 2


def test_vocs_palettes_rims_and_lists_are_read(tmp_path):
    formats.images(tmp_path / "JPEGImages")
    for image, objects in OBJECTS.items():
        names, boxes = zip(*objects, strict=True)
        classes = [1 + formats.NAMES.index(name) for name in names]
        for folder, values in (("Object", [1, 2][: len(boxes)]), ("Class", classes)):
            file = tmp_path / f"Segmentation{folder}" / f"{image}.png"
            mask = Image.open(tools.mask_file(file, [(0, 0, 160, 3), *boxes], [255, *values]))
            mask.putpalette(list(range(256)) * 3)
            mask.save(file)
    written(tmp_path / "class_names.txt", "_background_\ncat\ndog\n")
    assert assert_clean(tmp_path).problems == []
    written(tmp_path / "ImageSets" / "Segmentation" / "train.txt", "a\nc\n")
    written(tmp_path / "ImageSets" / "Segmentation" / "val.txt", "b\n")
    assert ids(tmp_path) == {"train": "ac", "val": "b"}
    for file in (tmp_path / "SegmentationObject").iterdir():
        file.unlink()
    assert "is a mask of classes" in str(look(tmp_path).errors[0])


def test_a_smoothed_mask_and_one_of_another_size_are_refused(tmp_path):
    masked(tmp_path, [[255]] * 3, "instances/{}.png")
    file = tmp_path / "instances" / "a.png"
    mask = Image.open(file).copy()
    mask.rotate(20, Image.Resampling.BICUBIC).save(file)
    assert "as after smoothing" in str(look(tmp_path).errors[0])
    mask.resize((80, 60), Image.Resampling.NEAREST).save(file)
    assert "annotated at 80 x 60" in str(look(tmp_path).errors[0])


def test_the_mask_of_a_missing_frame_takes_no_other_videos_frame(tmp_path):
    for video, frames, masks in (("bear", "x", "xy"), ("camel", "xy", "x")):
        for frame in frames:
            write_image(tmp_path / "frames" / video / f"{frame}.jpg", SIZE)
        for frame in masks:
            tools.mask_file(tmp_path / "instances" / video / f"{frame}.png", BOXES[:1], [1])
    assert [each.image.stem for each in look(tmp_path).splits["train"].examples] == ["x", "x"]


@pytest.mark.parametrize("name", ["instrument", "segway"])
def test_flat_drawings_of_a_class_are_no_masks(name, tmp_path):
    for folder in (name, "cat"):
        tools.mask_file(tmp_path / folder / "1.png", BOXES[:1], [255])
    assert look(tmp_path).format == "folders"


def test_photographs_of_masks_are_a_classifiers(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (20, 20, 3), np.uint8)
    for name in ("mask", "bare"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.png").write_bytes(formats.png(noise))
    assert look(tmp_path).format == "folders"


@settings(max_examples=10)
@given(arrays(np.uint8, (4, 5), elements=st.integers(0, 5)).filter(lambda x: x.any() > x.all()))
def test_each_value_becomes_exactly_its_pixels(tmp_path_factory, cells):
    folder = tmp_path_factory.mktemp("masks")
    values = np.kron(cells, np.ones((10, 10), np.uint8))
    write_image(folder / "a.jpg", values.shape)
    (folder / "a_instances.png").write_bytes(formats.png(values))
    example = first_example(folder)
    numbers = np.unique(values[values > 0])
    assert len(example.boxes) == len(numbers)
    for slot, number in enumerate(numbers):
        assert (drawn(example, slot) == (values == number)).all()


@pytest.mark.parametrize("mode", ["1", "P", "I;16", "LA", "RGB", "RGBA"])
def test_reading_a_mask_takes_little_more_memory_than_its_values(mode, tmp_path):
    picture = Image.new("RGB", (1000, 1000))
    picture.paste((250, 200, 100), (0, 0, 10, 10))
    picture.convert(mode).save(tmp_path / "mask.png")
    tracemalloc.start()
    try:
        values = read_mask(tmp_path / "mask.png").values
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert values.dtype == np.int32 and np.count_nonzero(values) > 80
    assert peak < 2.5 * values.nbytes
