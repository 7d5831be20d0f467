"""Which images a run trains on, and which it is scored on."""

import shutil
from base64 import b64decode
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageOps

from hvd_detect.config.schema import Config, DataConfig
from hvd_detect.data import holdout
from hvd_detect.data.data_state import without_names
from hvd_detect.data.dataset import DataState, KnownDataset, load_dataset, load_for_scoring
from hvd_detect.data.drafts import NOTICE, write_notice
from hvd_detect.data.formats.builder import SplitBuilder
from hvd_detect.errors import InputError
from hvd_detect.runs.checkpoints import Progress, State
from hvd_detect.serving.metadata import without_private
from tests.data.photographs import clip, names_in, photograph, photographs, write_set


def config_of(*paths, **settings):
    first, *more = map(str, paths)
    return DataConfig(first, tuple(more) or None, **settings)


def load(*paths, past=None, earlier=None, **settings):
    return load_dataset(config_of(*paths, **settings), "boxes", past=past, earlier=earlier)


def state_of(data, holdout=0.1, **more):
    fields = {"datasets": data.datasets, "trained_on": data.trained_on}
    return DataState(data.train.classes, holdout, data.held_out, **fields | more)


def clips_in(split):
    return {name.partition("_")[0] for name in names_in(split)}


def clips(count, frames):
    return {name: x for seed in range(count) for name, x in clip(seed, frames).items()}


@pytest.mark.parametrize(("count", "frames"), [(20, 3), (4, 12)])
def test_a_holdout_takes_whole_clips(count, frames, tmp_path):
    data = load(write_set(tmp_path, clips(count, frames)))
    assert clips_in(data.val) and clips_in(data.val).isdisjoint(clips_in(data.train))
    assert len(data.train.examples) >= count * frames / 2
    assert not data.val.has_twin_in_training.any()


@pytest.mark.parametrize("pan", [0, 1])
def test_of_a_single_clip_the_last_stretch_is_held_out(pan, tmp_path):
    data = load(write_set(tmp_path, clip(0, 40, "{frame}.png", pan)))
    assert names_in(data.val) == ["36.png", "37.png", "38.png", "39.png"]
    assert len(data.train.examples) == 36 and data.val.has_twin_in_training[0]


def test_a_holdout_of_long_clips_has_two_if_it_can(tmp_path):
    assert len(clips_in(load(write_set(tmp_path, clips(8, 10))).val)) == 2


def test_the_only_clip_of_a_class_is_not_held_out_whole(tmp_path):
    cats = write_set(tmp_path / "a", clip(0, 10))
    data = load(cats, write_set(tmp_path / "b", clip(1, 10), boxes=["dog"]))
    assert data.train.class_counts.tolist() == [9, 9] and data.val.class_counts.tolist() == [1, 1]


def test_copies_of_scored_photographs_leave_training_and_looser_twins_stay(tmp_path, capsys):
    own = tmp_path / "own"
    write_set(own / "train", photographs(range(10)) | {"flip.png": ImageOps.mirror(photograph(21))})
    write_set(own / "val", photographs(range(20, 23)))
    write_set(own / "test", photographs([9, 30], "test{}.png"))
    added = write_set(tmp_path / "added", photographs([20, 40, 41], "added{}.png"))
    data = load(own, added)
    assert "1 image left out of training" in capsys.readouterr().err
    assert names_in(data.val) == ["photo20.png", "photo21.png", "photo22.png"]
    expected = {*photographs(range(9)), "flip.png", "added40.png", "added41.png"}
    assert set(names_in(data.train)) == expected
    assert data.val.has_twin_in_training.tolist() == [False, True, False]
    assert len(load(own, added, train_on_scored=True).train.examples) == 14

    def scored(path=None, split=None):
        return load_for_scoring(config_of(own, added), path, state_of(data), "boxes", split)

    assert scored().has_twin_in_training.tolist() == [False, True, False]
    assert names_in(scored(split="train")) == names_in(data.train)
    assert names_in(scored(split="test")) == ["test9.png", "test30.png"]
    assert scored(str(added)).has_twin_in_training.tolist() == [False, True, True]
    with pytest.raises(InputError, match="has no test split"):
        scored(str(added), "test")
    shutil.rmtree(added)
    assert scored(str(own)).has_twin_in_training is None


def test_a_validation_split_that_is_the_training_data_gives_way_to_a_holdout(tmp_path):
    write_set(tmp_path, photographs(range(20)))
    config = config_of(tmp_path, val=str(tmp_path))
    data = load_dataset(config, "boxes")
    assert (len(data.train.examples), len(data.val.examples)) == (18, 2)
    assert not data.val.has_twin_in_training.any()
    assert names_in(load_for_scoring(config, None, state_of(data), "boxes")) == names_in(data.val)
    assert load_dataset(replace(config, holdout=0), "boxes").val.has_twin_in_training.all()


def test_the_order_of_the_sets_changes_no_run_new_or_resumed(tmp_path):
    first = write_set(tmp_path / "a", photographs(range(20)))
    second = write_set(tmp_path / "b", photographs(range(20, 50)), boxes=["dog"])

    def result(data):
        return names_in(data.train), names_in(data.val), data.order_checksum

    began = load(first, second)
    assert len(began.val.examples) == 2 + 3
    assert result(load(second, first)) == result(began)
    moved = first.rename(tmp_path / "z"), second.rename(tmp_path / "y")
    resumed = load(*reversed(moved), past=state_of(began))
    assert result(resumed) == result(began) and resumed.train.classes == ("cat", "dog")


@pytest.mark.parametrize("stored", [("a", "b"), ("b", "a")])
def test_a_released_run_resumes_on_the_images_that_it_had(stored, tmp_path):
    """It kept the order of --data, lent from a set beside a validation split, and kept copies."""
    write_set(tmp_path / "a" / "train", photographs(range(3)))
    write_set(tmp_path / "a" / "val", photographs([2, 3], "val{}.png"))
    write_set(tmp_path / "b", photographs(range(4, 7)))
    held_out = {"a": (), "b": ("photo5",)}
    trained = {"a": list(photographs(range(3))), "b": ["photo4.png", "photo6.png"]}
    datasets = tuple(KnownDataset(str(tmp_path / name), None) for name in stored)
    past = DataState(("cat",), 0.1, tuple(held_out[name] for name in stored), datasets=datasets)
    for _ in range(2):
        data = load(tmp_path / "a", tmp_path / "b", past=past, train_on_scored=True)
        assert names_in(data.train) == trained[stored[0]] + trained[stored[1]]
        assert names_in(data.val) == ["val2.png", "val3.png", "photo5.png"]
        past = state_of(data)


def test_each_image_is_in_one_fold_with_its_twins(tmp_path):
    write_set(tmp_path / "train", clips(6, 4))
    write_set(tmp_path / "val", photographs([50, 51]))
    folds = [load(tmp_path, folds=3, fold=fold) for fold in range(3)]
    assert sorted(name for each in folds for name in names_in(each.val)) == sorted(clips(6, 4))
    for each in folds:
        assert len(each.train.examples) == 16
        assert clips_in(each.val).isdisjoint(clips_in(each.train))
    config, past = config_of(tmp_path, folds=3, fold=1), state_of(folds[1], fold=(3, 1))
    assert names_in(load_for_scoring(config, None, past, "boxes")) == names_in(folds[1].val)
    assert len(load_for_scoring(config, None, past, "boxes", "val").examples) == 2
    with pytest.raises(InputError, match="cannot be dealt into 7 folds"):
        load(tmp_path, folds=7)


@given(st.lists(st.integers(0, 25), min_size=2, max_size=60), st.sampled_from([0.1, 0.3, 0.9]))
def test_a_holdout_leaves_something_and_cuts_only_groups_that_are_too_large(groups, fraction):
    builder = SplitBuilder("set")
    for index in range(len(groups)):
        builder.add_image(str(index), f"/set/{index}.png", (8, 8))
    groups = np.array(groups)
    split = replace(builder.finish(("cat",), {}, lambda *_: ("", "")), twin_groups=groups)
    chosen = holdout.draw(split, fraction, np.zeros(len(groups), int))
    assert not chosen.all() and chosen.any() == (round(fraction * len(groups)) > 0)
    if np.bincount(groups).max() <= 0.3 * len(groups):
        assert set(groups[chosen]).isdisjoint(groups[~chosen])


def test_fine_tuning_on_grown_data_keeps_the_holdout(tmp_path):
    first = load(write_set(tmp_path / "half", photographs(range(30))))
    grown = write_set(tmp_path / "all", photographs(range(90)))
    assert set(names_in(load(grown).val)) != set(names_in(first.val))
    second = load(grown, earlier=state_of(first))
    assert names_in(second.val) == names_in(first.val) and len(second.train.examples) == 87
    assert names_in(load(grown, past=state_of(second)).val) == names_in(first.val)
    other = write_set(tmp_path / "other", photographs(range(100, 120)))
    assert len(load(other, earlier=state_of(first)).val.examples) == 2


def test_fine_tuning_is_not_scored_on_what_the_first_run_trained_on(tmp_path):
    first = state_of(load(write_set(tmp_path / "half", photographs(range(20))), holdout=0), 0)
    renamed = photographs(range(40), "new{}.png")
    data = load(write_set(tmp_path / "all", renamed), earlier=first)
    assert len(data.val.examples) == 2 and set(names_in(data.val)) <= set(list(renamed)[20:])

    write_set(tmp_path / "split" / "train", photographs(range(18)))
    write_set(tmp_path / "split" / "val", photographs(range(18, 22)))
    data = load(tmp_path / "split", earlier=first)
    resumed = load(tmp_path / "split", past=state_of(data))
    assert names_in(data.val) == names_in(resumed.val) == ["photo20.png", "photo21.png"]


def test_fine_tuning_finds_the_holdout_of_a_checkpoint_that_names_no_images(tmp_path):
    images = photographs(range(40), "a{}_jpg.rf.0123456789abcdef0123456789abcdef.png")
    first = load(write_set(tmp_path, images))
    shared = without_names(first.trained_on)
    assert len(b64decode(first.trained_on)) == 2 * len(b64decode(shared)) == 2 * 4 * 36
    earlier = DataState(first.train.classes, 0.1, trained_on=shared)
    assert names_in(load(tmp_path, earlier=earlier).val) == names_in(first.val)


def test_fine_tuning_tells_a_new_export_from_other_photographs_of_the_same_names(tmp_path):
    def export(folder, seeds, side):
        names = (f"{number}_jpg.rf.{side:032x}.jpg" for number in range(len(seeds)))
        pictures = (photograph(seed, side) for seed in seeds)
        return write_set(tmp_path / folder, dict(zip(names, pictures, strict=True)))

    first = state_of(load(export("first", range(10), 48), holdout=0), 0)
    write_set(tmp_path / "second" / "train", photographs(range(20, 25)))
    export("second/val", [0, 1, 32, 33, 34], 64)
    scored = names_in(load(tmp_path / "second", earlier=first).val)
    assert [name[0] for name in scored] == ["2", "3", "4"]


def test_a_test_split_without_labels_takes_nothing_from_training(tmp_path):
    write_set(tmp_path / "train", photographs(range(6)))
    write_set(tmp_path / "val", photographs([6]))
    write_set(tmp_path / "test", photographs(range(3)), [], ["cat"])
    assert len(load(tmp_path).train.examples) == 6


def test_a_set_labels_the_classes_that_it_has_boxes_of(tmp_path, capsys):
    names = ["cat", "dog", "unused"]
    write_set(tmp_path / "cats" / "train", photographs([0]), ["cat"], names)
    write_set(tmp_path / "cats" / "val", photographs([1]), ["cat"], names)
    write_set(tmp_path / "dogs" / "train", photographs([2]), ["dog"], names)
    write_set(tmp_path / "dogs" / "val", photographs([3]), ["cat", "dog"], names)
    write_set(tmp_path / "empty", photographs([4]), [], names)
    paths = [tmp_path / name for name in ("cats", "dogs", "empty")]

    def labelled(split):
        rows = {
            name: each.labelled for name, each in zip(names_in(split), split.examples, strict=True)
        }
        return [rows[name].astype(int).tolist() for name in sorted(rows)]

    data = load(*paths, tile=32)
    assert 'cats/train/annotations.json does not label "dog"' in capsys.readouterr().out
    assert labelled(data.train) == [[1, 0, 1], [0, 1, 1], [1, 1, 1]]
    scored = load_for_scoring(config_of(*paths), None, state_of(data), "boxes")
    assert labelled(data.val) == labelled(scored) == [[1, 0, 1], [1, 1, 1]]
    assert load(paths[0]).train.examples.labelled is None

    dogs = write_set(tmp_path / "only_dogs", photographs([5]), ["dog"])
    scored = load_for_scoring(config_of(*paths), str(dogs), state_of(data), "boxes")
    assert labelled(scored) == [[0, 1, 0]]


def test_an_export_knows_its_training_images_among_those_that_it_is_scored_on(tmp_path):
    data = load(write_set(tmp_path, photographs(range(20))))
    run = State(
        Progress(), Config(), data.train.classes, {}, 1, None, "boxes", trained_on=data.trained_on
    )
    export = without_private(run)
    scored = load_for_scoring(export.config.data, str(tmp_path), export.data_state, "boxes")
    assert names_in(scored.where(~scored.has_twin_in_training)) == names_in(data.val)


def test_drafted_labels_are_trained_on_and_never_held_out(tmp_path):
    own = write_set(tmp_path / "own", photographs(range(20)))
    drafts = write_set(tmp_path / "labels" / "train", photographs(range(20, 60)))
    write_notice(drafts.parent, 0.5)
    data = load(own, drafts)
    assert names_in(data.val) == names_in(load(own).val) and len(data.train.examples) == 58
    assert load(drafts).val is None
    (drafts.parent / NOTICE).unlink()
    assert len(load(own, drafts).val.examples) == 6
