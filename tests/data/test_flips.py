"""A new run flips its images only where that keeps their labels true."""

import io
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont

from hvd_detect.config.loading import make_config
from hvd_detect.config.schema import DataConfig
from hvd_detect.data import mirror_images
from hvd_detect.data.dataset import load_dataset
from hvd_detect.data.example import Skeleton
from hvd_detect.data.flips import settle_flips, why_not_flipped
from hvd_detect.data.formats.builder import SplitBuilder
from hvd_detect.data.keypoints import mirrored_by_name, settle_keypoints, with_keypoints
from hvd_detect.data.sides import partners_by_name
from hvd_detect.data.tiles import as_tiles
from hvd_detect.errors import InputError
from hvd_detect.training.planning.plan import make_plan
from tests.launching import tiny_request
from tests.sample_data import SHARED, needs_shared, write_coco

FLIP = "data.augment.flip"
MIRROR = "model.gfl.mirror"
ARROW = np.array([(10, 21), (26, 21), (26, 13), (39, 24), (26, 35), (26, 27), (10, 27)])
# The digit 2 of a seven-segment display.
TWO = np.array([
    (14, 8), (34, 8), (34, 26), (18, 26), (18, 36), (34, 36),
    (34, 40), (14, 40), (14, 22), (30, 22), (30, 12), (14, 12),
])  # fmt: skip
SHAPES = {
    "two": TWO,
    "five": TWO * [-1, 1] + [48, 0],
    "right": ARROW,
    "left": ARROW * [-1, 1] + [48, 0],
    "down": ARROW[:, ::-1],
    "up": ARROW[:, ::-1] * [1, -1] + [0, 48],
    "square": np.array([(12, 12), (36, 12), (36, 36), (12, 36)]),
}


def drawn(things, each=20, classes=None):
    """A split of shapes or characters, tilted and in any dark colour, in classes named 0, 1, ..."""
    random = np.random.default_rng(0)
    font = ImageFont.load_default(32)
    builder = SplitBuilder("drawn")
    for index in range(each * len(things)):
        label = index % len(things)
        mask = Image.new("L", (48, 48))
        if things[label] in SHAPES:
            ImageDraw.Draw(mask).polygon(SHAPES[things[label]].ravel().tolist(), 255)
        else:
            ImageDraw.Draw(mask).text((14, 4), things[label], 255, font)
        mask = mask.rotate(random.uniform(-10, 10), translate=random.integers(-4, 5, 2).tolist())
        picture = Image.fromarray(random.integers(120, 220, (48, 48, 3), np.uint8))
        picture.paste(tuple(random.integers(0, 100, 3).tolist()), mask=mask)
        picture.save(encoded := io.BytesIO(), "BMP")
        builder.add_image(str(index), encoded.getvalue(), (48, 48))
        builder.add_box(index, 0, mask.getbbox(), label)
    names = classes or map(str, range(len(things)))
    return builder.finish(tuple(names), {}, lambda *_: ("drawn", ""))


def named(*classes):
    """A split with too few objects for their pixels to tell anything."""
    return drawn(["square"] * len(classes), each=1, classes=classes)


def augment_for(split, settings=None, users_keys=()):
    return settle_flips(make_config(settings or {}), split, set(users_keys)).data.augment


@pytest.mark.parametrize(
    "classes",
    [
        "turn_left turn_right", "LeftHand RightHand", "leftarrow rightarrow", "kidney-L kidney-R",
        "LF RF", "northeast northwest", "NE NW", "clockwise counter-clockwise", "CW CCW",
        "port starboard", "Pfeil_links Pfeil_rechts", "main_gauche main_droite", "esq dir",
        "flecha_izquierda flecha_derecha", "Sağ Sol", "налево направо", "左转 右转", "왼쪽 오른쪽",
        "← →", "stop no_left_turn", "stop keepRight", "A B C D F G H I J K",
    ],
)  # fmt: skip
def test_names_that_a_mirror_would_change_turn_the_flip_off(classes, capsys):
    assert augment_for(named(*classes.split())).flip == 0
    assert f"{FLIP}=0: a flip would teach wrong classes" in capsys.readouterr().out


@pytest.mark.parametrize(
    "classes",
    [
        "lamp ramp",
        "leftovers copyright",
        "right_whale orca",
        "up down",
        "0 1 2",
        "S M L",
        "port",
        "人 船 鸟 猫 狗 马 羊 牛 熊 杯",
    ],
)
def test_other_names_leave_it_on(classes, capsys):
    assert augment_for(named(*classes.split())).flip == 0.5
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("things", "said"),
    [
        (["left", "right"], 'a mirror image of "0" looks like "1"'),
        (["square", "up", "left", "right"], 'a mirror image of "2" looks like "3"'),
        (["two", "five"], 'a mirror image of "0" looks like "1"'),
        ("aobd", 'a mirror image of "2" looks like "3"'),
        ("0123456789", "mirror image"),
    ],
)
def test_numbered_classes_are_judged_by_their_pixels(things, said, capsys):
    assert augment_for(drawn(things)).flip == 0
    assert said in capsys.readouterr().out


@pytest.mark.parametrize("things", [["up", "down"], ["right", "up", "square"], ["right"]])
def test_lopsided_objects_whose_mirror_image_is_no_other_class_are_flipped(things):
    assert augment_for(drawn(things)).flip == 0.5


def test_four_objects_of_each_class_are_enough():
    assert augment_for(drawn(["left", "right"], each=4)).flip == 0


def test_the_pixels_are_judged_anew_only_when_an_image_or_an_object_changes(tmp_path, monkeypatch):
    split = drawn(["left", "right"])
    images = split.examples.images
    for index, content in enumerate(images):
        (tmp_path / f"{index}.bmp").write_bytes(content)
        images[index] = str(tmp_path / f"{index}.bmp")
    assert augment_for(split).flip == 0
    with monkeypatch.context() as patch:
        patch.delattr(mirror_images, "load_picture")
        assert augment_for(split).flip == 0

    objects = split.examples.objects
    relabelled = split.examples.with_objects(objects._replace(labels=objects.image // 20))
    assert augment_for(replace(split, examples=relabelled)).flip == 0.5
    for file in images:
        Image.new("L", (48, 48)).save(file)
    assert augment_for(split).flip == 0.5


def test_tiles_are_judged_by_their_whole_objects():
    assert augment_for(as_tiles(drawn(["left", "right"]), DataConfig(tile=32))).flip == 0


def test_an_unreadable_image_is_left_to_training():
    split = drawn(["left", "right"])
    split.examples.images[0] = b"damaged"
    assert augment_for(split).flip == 0


def test_each_flip_and_turn_is_judged_by_what_it_changes():
    settings = {"data.augment.vertical_flip": 0.5, "data.augment.quarter_turn": 0.5}

    def chances(split):
        augment = augment_for(split, settings)
        return augment.flip, augment.vertical_flip, augment.quarter_turn

    assert chances(named("thumbs_up", "thumbs_down")) == (0.5, 0, 0)
    assert chances(named("west", "east")) == (0, 0.5, 0)
    assert chances(named("cw", "ccw")) == (0, 0, 0.5)
    assert chances(drawn(["up", "down"]))[:2] == (0.5, 0)


def test_the_users_own_value_stays_with_a_warning(capsys):
    assert augment_for(named("left", "right"), {FLIP: 0.5}, [FLIP]).flip == 0.5
    assert f"set {FLIP}=0" in capsys.readouterr().err


def test_the_reason_is_given_without_a_config():
    sided = named("left", "right")
    assert '"left" and "right"' in why_not_flipped(sided)
    assert "learns keypoints" in why_not_flipped(posed_as("ab"))
    assert why_not_flipped(sided.where(np.zeros(2, bool))) is None


def test_a_new_run_plans_with_the_decision(world, tmp_path):
    data = write_coco(tmp_path / "data", [(48, 64)] * 12, names=("left", "right"))
    for overrides, flip in (([], 0), ([f"{FLIP}=0.5"], 0.5)):
        plan = make_plan(tiny_request(data, tmp_path / "run", *overrides), world.placements)
        assert plan.config.data.augment.flip == flip


@needs_shared
@pytest.mark.lengthy
@pytest.mark.parametrize("name", ["bccd", "raccoon", "soap", "aquarium"])
def test_real_photographs_are_flipped(name):
    assert augment_for(load_dataset(DataConfig(path=str(SHARED / name)), "boxes").train).flip == 0.5


@pytest.mark.parametrize(
    "pair",
    [
        "LWrist RWrist", "LF_paw RF_paw", "paw_FL paw_FR", "RL RR", "lankle rankle", "earL earR",
        "LEYE REYE", "leftear rightear", "left_eye_left_corner right_eye_right_corner",
        "ojo_izquierdo ojo_derecho", "LR_rear RR_rear", "左肩 右肩",
    ],
)  # fmt: skip
def test_keypoints_are_paired_in_any_usual_spelling(pair):
    names = ["Nose", *pair.split(), "tailbase", "spine_2", "root of tail"]
    assert mirrored_by_name(names) == (0, 2, 1, 3, 4, 5)


@given(st.lists(st.text("lrLR_eftigh1 ", max_size=6), max_size=8), st.booleans())
def test_a_partners_partner_is_the_name_itself(names, loosely):
    partners = partners_by_name(names, loosely=loosely)
    assert all(other != index and partners[other] == index for index, other in partners.items())


def posed_as(names, mirrored=()):
    split = with_keypoints(named("animal"), names)
    return replace(split, skeleton=Skeleton(tuple(names), mirrored=mirrored))


@pytest.mark.parametrize(
    "names", ["left_eye right_eye ear1 ear2", "nose left_ear", "near_paw far_paw", "1 2 3"]
)
def test_a_keypoint_without_a_known_partner_stops_the_flip(names, capsys):
    split = posed_as(names.split())
    config = settle_keypoints(settle_flips(make_config({}), split, set()), split)
    assert config.data.augment.flip == 0 and config.model.keypoints.mirrored is None
    assert "To flip, set model.keypoints.mirrored" in capsys.readouterr().out
    with pytest.raises(InputError, match=r"Set model\.keypoints\.mirrored"):
        settle_keypoints(settle_flips(make_config({}), split, {FLIP}), split)


def test_partners_that_the_data_or_the_user_states_keep_it_on():
    assert augment_for(posed_as("ab", mirrored=(1, 0))).flip == 0.5
    assert augment_for(posed_as("ab"), {"model.keypoints.mirrored": (1, 0)}).flip == 0.5


def test_a_keypoint_whose_stated_partner_is_left_out_has_none():
    split = with_keypoints(posed_as("abcd", mirrored=(1, 0, 3, 2)), "abc")
    assert augment_for(split).flip == 0


def test_a_run_predicts_on_mirror_images_only_if_it_learns_from_them(capsys):
    def mirrors(split, settings=None, users_keys=()):
        config = make_config({"model.type": "gfl", MIRROR: True} | (settings or {}))
        return settle_flips(config, split, set(users_keys)).model.gfl.mirror

    hands = named("left hand", "right hand")
    assert mirrors(named("cat", "dog"))
    assert not mirrors(named("cat", "dog"), {FLIP: 0.0}, {FLIP})
    assert not mirrors(hands)
    assert f"{MIRROR}=false: the run has no flips" in capsys.readouterr().out
    assert mirrors(hands, users_keys={MIRROR})
    assert f"set {MIRROR}=false" in capsys.readouterr().err
