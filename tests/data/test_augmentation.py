"""Each augmentation keeps boxes and masks on their objects, which are red on a dark ground."""

import colorsys
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hvd_detect.config.schema import AugmentConfig, DataConfig, ResizeConfig, WindowConfig
from hvd_detect.data.transforms import mixing, warping
from hvd_detect.data.transforms.augment import augment
from hvd_detect.data.transforms.chain import Transforms
from hvd_detect.data.transforms.sample import Sample
from hvd_detect.data.transforms.tensor_sample import TensorSample
from hvd_detect.geometry.masks import paste_mask
from hvd_detect.training.feed import Feed
from hvd_detect.training.planning.plan import make_plan
from tests.launching import tiny_request

FRAME = np.array([96, 128])
randoms = st.integers(0, 10**6).map(np.random.default_rng)


def ellipse(size, box):
    y, x = np.mgrid[: size[0], : size[1]] + 0.5
    x0, y0, x1, y1 = box
    return np.hypot((2 * x - x0 - x1) / (x1 - x0), (2 * y - y0 - y1) / (y1 - y0)) < 1


def sample(random, label=0, size=None):
    """One ellipse, whose red is 200 plus its label."""
    size = size or tuple(random.integers(64, FRAME + 1))
    corner = random.integers(20, size=2)
    box = np.concatenate([corner, corner + random.integers(24, 44, 2)]).astype(np.float32)
    image = np.zeros((*size, 3), np.uint8)
    image[ellipse(size, box), 0] = 200 + label
    masks = ellipse((64, 64), (0, 0, 64, 64))[None].astype(np.uint8) * 255
    return Sample(image, box[None], np.array([label]), np.array([False]), masks)


def assert_masks_cover(found, pixels_of):
    for box, label, mask in zip(found.boxes, found.labels, found.masks, strict=True):
        drawn, wanted = paste_mask(mask / 255, box, found.image.shape[:2]), pixels_of(label)
        assert (drawn ^ wanted).sum() <= 0.1 * wanted.sum() + 25


@given(randoms)
def test_a_mosaic_fills_its_frame_and_keeps_each_visible_object(random):
    found = mixing.mosaic([sample(random, label) for label in range(4)], FRAME, 0, random)
    assert found.image.shape == (*FRAME, 3)
    assert set(np.unique(found.image)) - {0} <= set(200 + found.labels)
    assert_masks_cover(found, lambda label: found.image[..., 0] == 200 + label)


@given(randoms)
def test_a_pasted_object_hides_what_lies_under_it(random):
    found = mixing.copy_paste([sample(random, 0), sample(random, 50)], FRAME, 0, random)
    red = found.image[..., 0].astype(int)
    assert (red > 240).any() == (50 in found.labels)
    assert_masks_cover(found, lambda label: red > 225 if label else abs(red - 200) < 25)


@given(randoms)
def test_mixup_shows_the_objects_of_both(random):
    samples = [sample(random, label) for label in range(2)]
    found = mixing.mixup(samples, FRAME, 0, random)
    assert (found.boxes == np.concatenate([each.boxes for each in samples])).all()
    for x0, y0, x1, y1 in found.boxes.astype(int):
        assert found.image[(y0 + y1) // 2, (x0 + x1) // 2, 0] > 50


@given(randoms, st.booleans())
def test_a_turned_box_is_tight_about_its_object(random, with_masks):
    plain = sample(random, size=(64, 64))
    image = np.pad(plain.image, [(40, 40), (40, 40), (0, 0)])
    plain = replace(plain, image=image, boxes=plain.boxes + 40)
    found = warping.rotate_and_shear(
        plain if with_masks else replace(plain, masks=None), 180, 15, 0, random
    )
    is_red = found.image[..., 0] > 100
    assert found.boxes[0] == pytest.approx(Image.fromarray(is_red).getbbox(), abs=2)
    if with_masks:
        assert_masks_cover(found, lambda _: is_red)


@given(randoms)
def test_zooming_out_moves_the_box_with_its_object(random):
    plain = sample(random)
    found = warping.zoom_out(plain, 3, 0, random)
    assert found.image.shape == plain.image.shape
    red = Image.fromarray(found.image[..., 0] > 100).getbbox()
    assert found.boxes[0] == pytest.approx(red, abs=1.5)


def test_blur_softens_edges_and_keeps_the_brightness():
    plain = sample(random := np.random.default_rng(0))
    found = warping.blur(plain, random)
    assert len(np.unique(found.image)) > 5
    assert found.image.mean() == pytest.approx(plain.image.mean(), rel=0.02)


def test_hue_turns_colours_within_its_range_and_leaves_grey():
    data = DataConfig(augment=AugmentConfig(flip=0, hue=0.1))
    tensors = TensorSample(
        tf.constant([[[60, 160, 60], [90] * 3]], tf.uint8), tf.zeros([0, 4]), None
    )
    images = [
        augment(tensors, tf.constant([1, 2]), tf.constant(seed, tf.int64), data).image.numpy()[0]
        for seed in range(40)
    ]
    turns = [colorsys.rgb_to_hsv(*(image[0] / 255))[0] - 1 / 3 for image in images]
    assert -0.11 < min(turns) < -0.07 and 0.07 < max(turns) < 0.11
    assert all((image[1] == 90).all() for image in images)


def test_heavy_augmentations_come_by_their_chances_and_then_stop():
    config = DataConfig(augment=AugmentConfig(mosaic=0.5, mixup=0.2, heavy_until=0.8))
    transforms = Transforms(config, classes=1, positions=1000)
    needed = np.array([transforms.needed(position * 7919, position) for position in range(1000)])
    assert needed[:800].mean(axis=0) == pytest.approx([1, 0.5, 0.5, 0.5, 0.2], abs=0.05)
    assert needed[800:, 0].all() and not needed[800:, 1:].any()


def test_the_loader_mixes_until_the_last_part_of_the_run(dataset, world, tmp_path):
    def batches(*overrides):
        request = tiny_request(dataset, tmp_path, "model.type=mask_gfl", *overrides)
        return [x.batch for x in Feed(make_plan(request, world.placements), 0).batches(6, 1)]

    heavy = [f"data.augment.{key}" for key in ("mosaic=1", "copy_paste=1", "heavy_until=0.7")]
    plain, mixed = batches(), batches(*heavy)
    is_same = [np.array_equal(a.images, b.images) for a, b in zip(plain, mixed, strict=True)]
    assert is_same == [False] * 7 + [True] * 3
    counts = [sum(x.is_object.numpy().sum() for x in each[:7]) for each in (plain, mixed)]
    assert counts[1] > 1.3 * counts[0]


def marked(random):
    """A sample whose keypoints are a green and a blue spot within its ellipse."""
    plain = sample(random, size=tuple(FRAME))
    centre = (plain.boxes[0, :2] + plain.boxes[0, 2:]) / 2
    places = (centre + np.array([[-6, -3], [6, 3]])).round().astype(int)
    for channel, (x, y) in enumerate(places, 1):
        plain.image[y - 3 : y + 3, x - 3 : x + 3, channel] = 255
    keypoints = np.float32([np.column_stack([places, [2, 1]])])
    return replace(plain, masks=None, keypoints=keypoints)


def assert_on_their_spots(image, keypoints, channels=(1, 2)):
    for (x, y, seen), channel in zip(keypoints, channels, strict=True):
        if seen and 1 <= x < image.shape[1] - 1 and 1 <= y < image.shape[0] - 1:
            assert image[int(y) - 1 : int(y) + 1, int(x) - 1 : int(x) + 1, channel].max() > 40


@given(randoms)
def test_keypoints_stay_on_their_spots_through_every_warp_and_mixture(random):
    for found in (
        mixing.mosaic([marked(random) for _ in range(4)], FRAME, 0, random),
        mixing.mixup([marked(random) for _ in range(2)], FRAME, 0, random),
        warping.rotate_and_shear(marked(random), 180, 15, 0, random),
        warping.zoom_out(marked(random), 2, 0, random),
    ):
        for keypoints in found.keypoints:
            assert_on_their_spots(found.image, keypoints)


@pytest.mark.parametrize(
    "settings",
    [
        {"flip": 1},
        {"vertical_flip": 1},
        {"quarter_turn": 1},
        {"ssd_crop": True, "scale": (0.7, 1.4), "crop": 0.8},
        {"window": WindowConfig(chance=1)},
        {"pad": (60, 60)},
        {"square_crop": (0.6, 1.3)},
        {"square_zoom": (0.6, 2)},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_change_of_frame_moves_boxes_and_keypoints_with_the_pixels(settings):
    config = AugmentConfig(**{"flip": 0} | settings)
    data = DataConfig(size=128, augment=config, resize=ResizeConfig(padding=0))
    frames, whole = set(), 0
    for seed in range(20):
        plain = marked(np.random.default_rng(seed))
        tensors = TensorSample(
            *map(tf.constant, (plain.image, plain.boxes, [[[1]]], plain.keypoints))
        )
        canvas, seed = tf.constant([128, 128]), tf.constant(seed, tf.int64)
        found = augment(tensors, tf.constant(FRAME, tf.int32), seed, data, canvas, (1, 0))
        image, box = found.image.numpy(), found.boxes.numpy()[0]
        is_swapped = config.flip or config.vertical_flip
        assert_on_their_spots(image, found.keypoints.numpy()[0], (2, 1) if is_swapped else (1, 2))
        assert found.keypoints.numpy()[0, :, 2].tolist() == ([1, 2] if is_swapped else [2, 1])
        assert max(image.shape[:2]) <= 128
        assert image.shape[0] == image.shape[1] or not (config.square_crop or config.square_zoom)
        if min(box) >= 0 and (box[2:] <= image.shape[1::-1]).all():
            assert box == pytest.approx(Image.fromarray(image[..., 0] > 100).getbbox(), abs=3)
            whole += 1
        frames.add(tuple((box - plain.boxes[0]).round()))
    assert whole >= 3 and len(frames) > 10


def test_contrast_and_saturation_are_tensorflows():
    image = np.random.default_rng(0).integers(40, 200, (8, 8, 3), np.uint8)
    data = DataConfig(augment=AugmentConfig(flip=0, contrast=(1.2, 1.2), saturation=(0.7, 0.7)))
    tensors = TensorSample(tf.constant(image), tf.zeros([0, 4]), None)
    found = augment(tensors, tf.constant([8, 8]), tf.constant(0, tf.int64), data).image
    expected = tf.image.adjust_saturation(tf.image.adjust_contrast(np.float32(image), 1.2), 0.7)
    np.testing.assert_allclose(found, expected, atol=0.6)
