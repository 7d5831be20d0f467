"""Which images `predict --labels --keep` chooses."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvd_detect import predict
from hvd_detect.data.formats.layouts import find_splits
from hvd_detect.errors import InputError
from hvd_detect.inference.predicting import Job, predict_all
from hvd_detect.inference.prediction import Prediction
from hvd_detect.inference.worth_labelling import choose, colours_of


def found(*scores, label=0):
    count = len(scores)
    return Prediction(np.zeros((count, 4)), np.array(scores), np.full(count, label), [])


def grey(*levels):
    return np.array([colours_of(np.full((9, 7, 3), level, np.uint8)) for level in levels])


def test_doubtful_images_come_before_sure_ones_and_empty_ones():
    images = [found(0.99), found(0.02, 0.03), found(0.5)]
    assert choose(images, grey(0, 100, 200), classes=1, count=3) == [2, 0, 1]


def test_a_doubtful_image_is_not_chosen_twice_over():
    images = [found(0.5), found(0.5), found(0.9)]
    assert choose(images, grey(10, 10, 200), classes=1, count=2) == [0, 2]


def test_doubt_about_a_rare_class_counts_for_more():
    images = [*[found(0.5, 0.5)] * 5, found(0.6, label=1)]
    assert choose(images, grey(*range(6)), classes=2, count=1) == [5]


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.floats(0, 1), max_size=3), min_size=1, max_size=6), st.integers(1, 8))
def test_it_gives_as_many_different_images_as_there_can_be(scores, count):
    images = [found(*each) for each in scores]
    chosen = choose(images, grey(*[0] * len(images)), classes=2, count=count)
    assert len(set(chosen)) == len(chosen) == min(count, len(images))


def test_predict_drafts_only_those_and_lists_all(finished, photos, tmp_path, world, capsys):
    job = Job(finished, list(map(str, photos)), tmp_path, pictures=False, labels="yolo", keep=2)
    predict_all(job, world)
    assert len(find_splits(str(tmp_path / "labels"))["train"].read().examples) == 2
    printed = capsys.readouterr().out
    assert "in 3 images" in printed and "the 2 images most worth labelling" in printed


@pytest.mark.parametrize("flags", [["--keep=2"], ["--labels=coco", "--keep=0"]])
def test_keep_needs_labels_and_a_number_from_one(flags, monkeypatch):
    monkeypatch.setattr("sys.argv", ["predict", "run", "photos", "--output=found", *flags])
    with pytest.raises(InputError, match="--keep takes a number from 1, and goes with --labels"):
        predict.main()
