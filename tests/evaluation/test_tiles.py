"""Tiles: how they cover an image, how their detections merge, and training on them."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from benchmarks.tiles import write_pasted
from hvd_detect import api
from hvd_detect.config.schema import DataConfig
from hvd_detect.data.dataset import load_dataset
from hvd_detect.data.loading.batching import load_batches
from hvd_detect.data.loading.fetching import LoadRequest
from hvd_detect.data.tiles import as_tiles, tile_windows
from hvd_detect.inference.merging import merge_tiles, suppress_across_classes
from hvd_detect.inference.prediction import Prediction
from tests.sample_data import COLOURS, PLAIN, make_split, write_coco, write_image

SIDES = st.integers(20, 400)


@given(SIDES, SIDES, st.integers(32, 200), st.floats(0.1, 0.7))
def test_tiles_cover_the_image_and_overlap_enough(height, width, side, overlap):
    windows = tile_windows((height, width), DataConfig(tile=side, tile_overlap=overlap))
    for starts, ends, length in zip(windows.T[:2], windows.T[2:], (width, height), strict=True):
        assert starts.min() == 0 and ends.max() == length
        assert (ends - starts == min(side, length)).all()
        assert (np.diff(np.unique(starts)) <= side * (1 - overlap) + 1).all()


def ellipse(box, size):
    y, x = np.indices(size) + 0.5
    across, down = (
        (2 * z - box[n] - box[n + 2]) / (box[n + 2] - box[n]) for n, z in enumerate((x, y))
    )
    return across**2 + down**2 <= 1.5


@given(st.lists(st.tuples(*[st.integers(0, 190)] * 2, *[st.integers(6, 250)] * 2), max_size=5))
def test_objects_of_any_size_come_out_whole_and_once(objects):
    size = 200, 300
    truth = np.reshape([(x, y, x + w, y + h) for x, y, w, h in objects], (-1, 4))
    truth = truth.clip(0, [300, 200] * 2)
    masks, windows, tiles = [ellipse(box, size) for box in truth], [], []
    for mask, (x0, y0, x1, y1) in zip(masks, truth, strict=True):
        mask[:y0], mask[y1:], mask[:, :x0], mask[:, x1:] = 0, 0, 0, 0
    for x0, y0, x1, y1 in (windows := tile_windows(size, DataConfig(tile=96))):
        boxes = (truth - [x0, y0] * 2).clip(0, 96).astype(float)
        seen = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(axis=1))
        cut = [coco_mask.encode(np.asfortranarray(masks[n][y0:y1, x0:x1], np.uint8)) for n in seen]
        tiles.append(Prediction(boxes[seen], 0.9 - seen / 10, seen, cut))
    merged = merge_tiles(tiles, windows)
    assert merged.labels.tolist() == list(range(len(truth)))
    np.testing.assert_allclose(merged.boxes, truth, atol=2)
    for rle, mask in zip(merged.masks, masks, strict=True):
        assert (coco_mask.decode(rle) != mask).sum() <= 0.03 * mask.sum()


def test_neighbours_of_one_class_stay_apart_and_a_misnamed_piece_goes():
    windows = tile_windows((100, 175), DataConfig(tile=100))
    left = [[78, 10, 88, 20], [88, 10, 97, 20], [90, 50, 100, 80]]
    right = [[3, 10, 13, 20], [13, 10, 22, 20], [15, 50, 45, 80]]
    tiles = [
        Prediction(np.array(boxes, float), np.array([0.9, 0.8, 0.7]), np.array(labels), [])
        for boxes, labels in ((left, [0, 0, 1]), (right, [0, 0, 0]))
    ]
    merged = merge_tiles(tiles, windows)
    np.testing.assert_allclose(merged.boxes, [*left[:2], [90, 50, 120, 80]])
    assert merged.labels.tolist() == [0, 0, 0]


def test_across_classes_an_object_keeps_its_best_class():
    boxes = np.array([[0, 0, 10, 10], [1, 0, 10, 10], [8, 0, 18, 10]], float)
    found = Prediction(boxes, np.array([0.9, 0.8, 0.7]), np.arange(3), [])
    assert suppress_across_classes(found, 0.5).labels.tolist() == [0, 2]


def test_a_training_tile_has_the_pixels_boxes_and_masks_of_its_window(tmp_path):
    box, triangle = [100, 30, 140, 60], [np.array([100, 30, 140, 30, 100, 60.0])]
    write_image(tmp_path / "a.png", (400, 400), [("cat", box)])
    split = make_split(tmp_path / "a.png", (400, 400), [{"box": box, "outline": triangle}])
    config = replace(PLAIN, tile=128, size=64)
    tiles = as_tiles(split, config).examples
    assert sorted(tiles.object_counts) == [0, 0, 1, 1]
    requests = [LoadRequest(x, (64, 64), (64, 64), 1) for x in tiles if len(x.labels)]
    batch = next(load_batches(lambda _: requests, 1, config, masks=True, threads=1)).batch
    assert batch.boxes.numpy().tolist() == [[[50, 15, 64, 30]], [[4.5, 15, 24.5, 30]]]
    assert batch.images[0, 20, 55].numpy().tolist() == list(COLOURS["cat"])
    assert batch.images[1, 20, 10].numpy().tolist() == list(COLOURS["cat"])
    assert batch.mask_boxes[0, 0, 2] == 70
    assert (batch.masks[:, 0, 5, 5] == 255).numpy().all() and not batch.masks[
        :, 0, -5, -5
    ].numpy().any()


@pytest.mark.lengthy
def test_pasted_images_score_in_tiles_as_they_do_alone(finished, tmp_path):
    # The run's own 18 validation images are too few: on them, chance moves a score by up to 0.2.
    write_coco(tmp_path / "single", [(48, 64)] * 180, seed=2)
    single = load_dataset(DataConfig(path=str(tmp_path / "single"), holdout=0), "masks").train
    write_pasted(single, tmp_path / "large", 3)

    alone = api.evaluate(finished, tmp_path / "single")
    tiled = api.evaluate(finished, tmp_path / "large", {"data.tile": 64})
    shrunk = api.evaluate(finished, tmp_path / "large")
    for key in ("bbox/AP50", "segm/AP50"):
        # Tiles cost this model up to 0.06, and about 0.1 if their detections are not merged.
        assert tiled[key] > alone[key] - 0.08
        assert tiled[key] > shrunk[key] + 0.3
