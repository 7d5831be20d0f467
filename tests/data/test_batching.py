import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from pycocotools import mask as coco_mask

from hvd_detect.config.schema import AugmentConfig, DataConfig
from hvd_detect.data.loading.batching import LoadRequest, load_batches
from hvd_detect.data.outlines import box_bitmap, read_outline, to_rle
from hvd_detect.geometry.masks import paste_mask
from hvd_detect.models.rcnn.box_head import Regions
from hvd_detect.models.rcnn.mask_head import mask_targets
from tests.sample_data import PLAIN, make_split

SIZE, CANVAS = (120, 160), (96, 128)
# An L, which no flip or turn maps onto itself.
POLYGON = [[30, 20, 70, 20, 70, 70, 130, 70, 130, 100, 30, 100]]
BOX = [30, 20, 130, 100]
EVERYTHING = AugmentConfig(flip=0.5, vertical_flip=0.5, scale=(0.4, 1.6), crop=0.6, colour=0.2)


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """A white L on black."""
    path, outline = tmp_path_factory.mktemp("images") / "l.png", read_outline(POLYGON, SIZE)
    Image.fromarray(coco_mask.decode(to_rle(outline, SIZE)) * 255).save(path)
    return make_split(path, SIZE, [{"box": BOX, "outline": outline}]).examples[0]


def load(example, seeds, augmentation, threads=1, slots=2):
    requests = [LoadRequest(example, (90, 120), CANVAS, slots, seed) for seed in seeds]
    return next(
        load_batches(lambda _: requests, 1, DataConfig(augment=augmentation), True, threads)
    ).batch


@pytest.mark.parametrize("augmentation", [EVERYTHING, AugmentConfig(ssd_crop=True, scale=(0.5, 1))])
def test_boxes_and_masks_follow_every_augmentation(example, augmentation):
    batch = load(example, range(60), augmentation)
    whole = Regions(batch.boxes[:, :1], tf.zeros([60, 1], tf.int32), None, None, None)
    targets = mask_targets(whole, batch, 56)[0].numpy()[:, 0]
    assert batch.is_object.numpy()[:, 0].sum() > 50 and not batch.is_object.numpy()[:, 1].any()
    assert len({tuple(size) for size in batch.sizes.numpy()}) > 20
    for row in np.flatnonzero(batch.is_object[:, 0]):
        height, width = batch.sizes[row].numpy()
        white = batch.images[row, :height, :width, 0].numpy() > 128
        box = batch.boxes[row, 0].numpy()
        mask = paste_mask(targets[row] >= 0.5, box, (height, width))
        assert (mask & white).sum() / (mask | white).sum() > 0.9
        if (box == batch.mask_boxes[row, 0]).numpy().all():
            y, x = np.nonzero(white)
            np.testing.assert_allclose(box, [x.min(), y.min(), x.max() + 1, y.max() + 1], atol=1)


def test_an_image_depends_on_its_seed_alone(example):
    first, second = load(example, [5, 6, 7], EVERYTHING), load(example, [7, 5], EVERYTHING, 2)
    for one, other in zip(first, second, strict=True):
        assert one is other is None or (one.numpy()[[2, 0]] == other.numpy()).all()
    assert (first.images[0] != first.images[1]).numpy().any()


def test_without_augmentation_an_image_is_only_resized_and_a_crowd_is_no_object(example):
    batch = load(replace(example, crowd=np.array([True])), [0], PLAIN.augment)
    assert batch.boxes[0, 0].numpy().tolist() == [22.5, 15, 97.5, 75]
    assert batch.is_ignored.numpy().tolist() == [[True, False]]
    assert not batch.is_object.numpy().any()


def test_polygons_and_both_forms_of_rle_give_the_same_mask():
    rle = to_rle(read_outline(POLYGON, SIZE), SIZE)
    edges = np.flatnonzero(np.diff(coco_mask.decode(rle).ravel("F"), prepend=0, append=1))
    forms = [
        POLYGON,
        {"size": list(SIZE), "counts": rle["counts"].decode()},
        {"size": list(SIZE), "counts": np.diff(edges, prepend=0).tolist()},
    ]
    polygon, text, numbers = (box_bitmap(read_outline(f, SIZE), np.array(BOX)) for f in forms)
    assert (text == numbers).all()
    assert ((polygon > 127) == (text > 127)).mean() > 0.98
    assert polygon[0, 0] == polygon[-1, -1] == 255 and polygon[0, -1] == 0


def test_a_hundred_masks_in_a_large_photograph_take_little_memory(tmp_path):
    size = (3000, 4000)
    Image.new("RGB", size[::-1]).save(tmp_path / "large.jpg")
    annotations = []
    for n in range(100):
        outline = read_outline([[20 * n, 0, 20 * n + 900, 0, 20 * n, 900]], size)
        outline = to_rle(outline, size) if n % 10 == 0 else outline
        annotations.append({"box": [20 * n, 0, 20 * n + 900, 900], "outline": outline})
    example = make_split(tmp_path / "large.jpg", size, annotations).examples[0]
    tracemalloc.start()
    batch = load(example, [0], PLAIN.augment, slots=100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60e6  # whole masks would take 1,200 MB
    np.testing.assert_allclose(batch.masks.numpy().mean(axis=(0, 2, 3)), 127.5, rtol=0.05)


def test_an_image_that_fails_is_named_and_shifts_no_other(example, tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, SIZE, np.uint8)
    Image.fromarray(noise).save(path := tmp_path / "cut.jpg")
    path.write_bytes(path.read_bytes()[:2000])
    cut, gone = replace(example, image=path), replace(example, image=tmp_path / "gone.jpg")
    steps = [[example] * 3, [example, cut, example], [gone, example, cut], [example] * 3]

    def requests(step):
        return [
            LoadRequest(x, (90, 120), CANVAS, 1, 3 * step + row)
            for row, x in enumerate(steps[step])
        ]

    loaded = list(load_batches(requests, 4, PLAIN, masks=False, threads=2))
    assert [list(each.faults) for each in loaded] == [[], [1], [0, 2], []]
    assert "cut.jpg: is damaged" in loaded[1].faults[1]
    assert "gone.jpg: is missing" in loaded[2].faults[0]
    assert np.ravel([each.batch.seeds for each in loaded]).tolist() == list(range(12))
    has_object = [each.batch.is_object.numpy()[:, 0].tolist() for each in loaded]
    assert has_object == [[x is example for x in step] for step in steps]


@pytest.mark.parametrize("size", [(180, 240), (360, 480), (720, 960), (722, 962)])
def test_a_large_jpeg_decoded_at_a_smaller_size_keeps_its_box_and_mask(size, tmp_path):
    scale, path = size[0] / SIZE[0], tmp_path / "l.jpg"
    outline = read_outline((np.array(POLYGON) * scale).tolist(), size)
    Image.fromarray(coco_mask.decode(to_rle(outline, size)) * 255).save(path)
    objects = [{"box": np.multiply(BOX, scale), "outline": outline}]
    batch = load(make_split(path, size, objects).examples[0], [0], PLAIN.augment)
    rows, columns = np.nonzero(batch.images[0, :90, :120, 0] > 128)
    drawn = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    np.testing.assert_allclose(batch.boxes[0, 0], drawn, atol=0.6)
    assert batch.masks[0, 0, 0, -1] == 0 and batch.masks[0, 0, -2, -2] == 255
