from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from examples.mosaic import Mosaic
from hvd_detect import api
from hvd_detect.config.schema import DataConfig
from hvd_detect.data.loading.stream import Stream
from hvd_detect.data.transforms.chain import Transforms
from hvd_detect.geometry.masks import paste_mask
from hvd_detect.training.feed import Feed
from hvd_detect.training.planning.plan import make_plan
from tests.launching import tiny_request
from tests.sample_data import write_coco


def as_overrides(*transforms):
    return api._as_overrides({"data.transforms": transforms})


@pytest.fixture
def feed(world, tmp_path):
    data = write_coco(tmp_path / "data", [(48, 64), (64, 40), (32, 64)] * 6)

    def make(transforms, *overrides, ranks=1):
        settings = *as_overrides(*transforms), "model.type=mask_rcnn", "data.holdout=0", *overrides
        plan = make_plan(tiny_request(data, tmp_path / "run", *settings), world.placements * ranks)
        return Feed(plan, ranks - 1).batches(plan.local_batches[-1], threads=2)

    return make


def test_boxes_and_masks_follow_a_mosaic_of_unlike_images_on_any_rank(feed):
    chain = [Mosaic(chance=1), Mosaic(chance=0)]
    whole, last = ([x.batch for x in feed(chain, ranks=ranks)] for ranks in (1, 2))
    assert max(x.is_object.numpy().sum(axis=1).max() for x in whole) > 4
    for batch, part in zip(whole, last, strict=True):
        for expected, found in zip(batch.take([3, 4, 5]), part, strict=True):
            np.testing.assert_array_equal(found, expected)
        for row, slot in np.argwhere(batch.is_object):
            pixels, box = batch.images[row].numpy().astype(int), batch.boxes[row, slot].numpy()
            inside = paste_mask(batch.masks[row, slot].numpy() / 255, box, pixels.shape[:2])
            # Under every mask lies red or blue, though the other object may cover some.
            assert (abs(pixels[..., 0] - pixels[..., 2])[inside] > 40).mean() > 0.7


def test_a_transform_learns_each_position_once(feed):
    seen = []
    list(feed([lambda samples, seed, position: seen.append(position) or samples[0]]))
    assert sorted(seen) == list(range(60))


def doubled(samples, seed, position):
    fields = {
        x: np.repeat(getattr(samples[0], x), 2, 0)
        for x in ("boxes", "labels", "is_ignored", "masks")
    }
    return replace(samples[0], **fields)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda samples, *_: samples, "returned a list. Return one Sample"),
        (lambda samples, *_: replace(samples[0], image=samples[0].image / 2), "Keep it uint8"),
        (lambda samples, *_: replace(samples[0], masks=None), "but not as many masks"),
        (
            lambda samples, *_: replace(samples[0], labels=samples[0].labels + 2),
            "classes from 0 to 1",
        ),
        (lambda x, *_: replace(x[0], boxes=x[0].boxes[:, [2, 1, 0, 3]]), "swap its two edges"),
        (lambda x, *_: replace(x[0], masks=x[0].masks > 0), "returned masks of bool"),
        (lambda x, *_: replace(x[0], labels=list(x[0].labels)), "its labels as a list"),
        (lambda *_: 1 / 0, r"(?s)failed at position \d+:.*ZeroDivisionError"),
        (doubled, "Set its attribute `added_objects`"),
    ],
)
def test_a_faulty_transform_is_named(feed, transform, message):
    with pytest.raises(api.InputError, match=message):
        list(feed([transform]))


@given(st.integers(-30, 30), st.integers(-30, 30))
def test_what_a_transform_moves_out_of_the_image_is_cut_from_box_and_mask(right, down):
    def shifted(samples, seed, position):
        return replace(samples[0], boxes=samples[0].boxes + np.array([right, down] * 2))

    box, mask = np.float32([4, 4, 28, 28]), np.zeros((64, 64), np.uint8)
    mask[:, :32] = 255
    row = {"images": np.zeros((32, 32, 3), np.uint8), "sizes": [32, 32], "seeds": 0, "labels": [0]}
    row |= {"boxes": [box], "is_object": [True], "is_ignored": [False]}
    rows = {key: np.array([x]) for key, x in (row | {"masks": [mask], "mask_boxes": [box]}).items()}
    names = (as_overrides(shifted)[0].partition("[")[2][:-1],)
    found = Transforms(DataConfig(transforms=names), 1, 1)(rows, np.array([32, 32]), 0)
    expected = np.zeros((96, 96), bool)
    expected[36 + down : 60 + down, 36 + right : 48 + right] = True
    assert found["is_object"][0] == (max(abs(right), abs(down)) < 28)
    pasted = paste_mask(found["masks"][0] / 255, found["boxes"][0], (32, 32))
    assert (pasted == expected[32:64, 32:64]).all()


@given(st.integers(0, 2**32 - 1), st.integers(0, 10**9), st.integers(1, 9), st.integers(1, 3))
def test_further_examples_follow_from_the_position_alone(seed, start, split, number):
    stream = Stream(np.zeros(1000, int), seed)
    whole = np.array(stream.partners(start, 10, number))
    parts = (
        stream.partners(start, split, number),
        stream.partners(start + split, 10 - split, number),
    )
    assert (np.concatenate(parts, axis=1) == whole).all()
    assert (whole != stream.partners(start, 10, number + 1)).any(axis=1).all()
