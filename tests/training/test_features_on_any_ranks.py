"""The promise, for the features that hold state or make decisions of their own."""

import itertools
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from hvd_detect.evaluation.stored_run import score_run
from hvd_detect.stored import checkpoints
from hvd_detect.training.job import train
from tests.launching import (
    JOBS,
    SMALL_GRAPH,
    launcher,
    records,
    run,
    tiny_request,
    train_arguments,
    weights,
)
from tests.nn.batch_norm import INPUTS, UPSTREAM, by_definition
from tests.sample_data import write_class_folders, write_coco

SSD = ["model.type=ssd", "optimizer.type=rmsprop", "optimizer.weight_decay=0.05"]
SSD += ["optimizer.ema_decay=0.9", "optimizer.decay=exponential", "optimizer.decay_steps=3"]
SSD += ["model.ghost_size=2", "model.ssd.convolutions=1", "model.frozen_stages=2"]
QUANTISED = ["model.quantisation.enabled=true", "model.quantisation.delay=2"]
MIXED = [f"data.augment.{key}=0.5" for key in ("mosaic", "copy_paste", "mixup", "blur")]
MIXED += ["data.augment.rotation=10", "data.augment.zoom_out=1.5", "data.augment.hue=0.05"]
MIXED += ["data.repeat_below=0.5", "optimizer.ema_decay=0.9", *SMALL_GRAPH]
MUON = ["optimizer.type=muon", "optimizer.learning_rate=2e-3"]
CLIPPED = ["optimizer.clip_norm=5", "optimizer.ema_decay=0.9"]
FEATURES = {
    "mixed": ["model.type=mask_gfl", *MIXED],
    "muon": ["model.type=gfl", *MUON, "optimizer.ema_decay=0.9", *SMALL_GRAPH],
    "detr": ["model.type=detr", *CLIPPED, *SMALL_GRAPH],
    "dfine": ["model.type=dfine", "model.dfine.norm=ghost", "model.ghost_size=2", *CLIPPED],
    "ghost": [*SSD, "model.norm=ghost", "model.ssd.form=fpnlite"],
    "sync": [*SSD, "model.norm=sync", "model.ssd.form=classic"],
    "quantised": [*SSD, *QUANTISED, "model.norm=frozen", "model.ssd.form=lite"],
    "classifier": ["model.type=classifier", "model.classifier.dropout=0.5", "model.norm=frozen"],
}
FEATURES["dfine"] += SMALL_GRAPH
FEATURES["efficientdet"] = [*SSD, "model.ssd.form=efficientdet", "model.pyramid.type=bifpn"]
FEATURES["efficientdet"] += ["model.pyramid.repeats=1", "model.backbone=efficientnet_b0"]
FEATURES["efficientdet"] += ["model.backbone_width=64", "model.norm=frozen", "model.ssd.norm=ghost"]
FEATURES["efficientdet"] += ["model.frozen_stages=3", "data.augment.square_zoom=[0.7,1.4]"]
FEATURES["centernet"] = ["model.type=keypoint_centernet", "model.centernet.giou_weight=2", *CLIPPED]
FEATURES["centernet"] += [*SMALL_GRAPH, "data.augment.quarter_turn=0.5", "data.augment.mosaic=0.3"]
FEATURES["quantised"] += ["model.ssd.norm=ghost"]
FEATURES["classifier"] += ["optimizer.ema_decay=0.9", "train.eval_every=6"]
# At this rate, no score changes.
PATIENT = ["optimizer.learning_rate=1e-12", "train.eval_every=2", "train.patience=2", *SMALL_GRAPH]
STEPS = 6
pytestmark = pytest.mark.lengthy


@pytest.fixture(scope="module")
def runs(tmp_path_factory, dataset, posed, world):
    """Six steps of six images on one rank, on two, and on two and then one."""
    folder = tmp_path_factory.mktemp("features")
    write_class_folders(folder / "classes", 60)
    write_coco(folder / "birds", [(48, 64)] * 30, seed=2, names=("dog", "bird"))

    def arguments(feature, way):
        data = {"classifier": folder / "classes", "centernet": posed}.get(feature, dataset)
        more = [f"data.more=[{folder / 'birds'}]"] if feature == "mixed" else []
        return data, folder / feature / way, f"train.steps={STEPS}", *FEATURES[feature], *more

    unequal = "train.batch_per_rank=[4,2]"
    jobs = [["train", *train_arguments(*arguments(x, "two"), unequal)] for x in FEATURES]
    jobs += [["train", *train_arguments(dataset, folder / "patient", *PATIENT)]]
    # Only without a checkpoint after each step does the host get ahead.
    sparse = "train.checkpoint_every=0", "train.xla=true", unequal
    jobs += [["run_ahead"], ["train", *train_arguments(*arguments("mixed", "ahead"), *sparse)]]
    jobs += [["sync_norm_on_three_and_one", str(folder / "norm.npz")]]
    run([*launcher(2), *JOBS, json.dumps([["seed_each_rank_differently"], *jobs])])
    for feature in FEATURES:
        train(tiny_request(*arguments(feature, "one")), world)
        resumed = shutil.copytree(folder / feature / "two", folder / feature / "resumed")
        for step in range(4, STEPS + 1):
            shutil.rmtree(resumed / "checkpoints" / f"step-{step:08d}")
        # It then takes passes of four images, or under a sync norm one of six.
        train(tiny_request(*arguments(feature, "resumed"), unequal), world)
    return folder


def kind_of(name):
    if name.startswith("average/"):
        return "averages" * (kind_of(name.removeprefix("average/")) == "weights")
    kinds = {"mean": "statistics", "variance": "statistics", "reach": "ranges"}
    kinds |= {"mean_matches": "matches", "steps": "steps"}
    return kinds.get(name.rpartition("/")[2], "weights")


@pytest.mark.parametrize(
    ("feature", "way"), [*itertools.product(FEATURES, ["two", "resumed"]), ("mixed", "ahead")]
)
def test_every_way_learns_what_one_rank_learns(runs, feature, way):
    reference, other = runs / feature / "one", runs / feature / way
    expected, losses = ([line["loss"] for line in records(each)] for each in (reference, other))
    first, last, found = weights(reference, 1), weights(reference, STEPS), weights(other, STEPS)
    errors = {}
    for kind in set(map(kind_of, last)) - {""}:
        error, moved = (
            np.sqrt(sum(np.square(x[n] - last[n]).sum() for n in last if kind_of(n) == kind))
            for x in (found, first)
        )
        errors |= {kind: float(error / moved)} if moved or error else {}
    print(f"worst loss {abs(np.divide(losses, expected) - 1).max():.1e}", errors)
    # Measured: 2e-7 in a loss, and 1e-6 in the rest. Muon gives 4e-5 there, as it enlarges a
    # gradient's weakest directions, and the rounding in them, up to 140 times.
    assert losses == pytest.approx(expected, rel=5e-6)
    assert max(errors.values()) < (5e-4 if feature == "muon" else 3e-5)
    assert {"weights", "averages"} <= errors.keys()
    assert ("statistics" in errors, "ranges" in errors) == (
        feature in ("ghost", "sync", "quantised", "dfine", "efficientdet"),
        feature == "quantised",
    )
    assert [line["world_size"] for line in records(other)] == [2] * 3 + [2 - (way == "resumed")] * 3


@pytest.mark.parametrize("feature", FEATURES)
def test_a_checkpoint_has_the_same_names_and_size_on_any_ranks(runs, feature):
    for name in ("weights.safetensors", "optimizer.safetensors"):
        one, two = (runs / feature / x / "checkpoints/step-00000006" / name for x in ("one", "two"))
        assert load_file(one).keys() == load_file(two).keys()
        assert one.stat().st_size == two.stat().st_size


def test_two_ranks_stop_early_at_the_step_at_which_one_does(runs):
    assert [line["step"] for line in records(runs / "patient", "val")] == [2, 4, 6]
    assert records(runs / "patient")[-1]["step"] == 6


def test_sync_norm_on_shares_of_three_and_one_is_batch_norm_on_four(runs):
    found = np.load(runs / "norm.npz")
    for name, expected in by_definition(INPUTS, UPSTREAM).items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-5, atol=1e-5, err_msg=name)


def test_the_average_follows_tensorflow_1s_rule(runs):
    name, run_folder = "head/classes/kernel", runs / "classifier" / "two"
    expected = weights(run_folder, 1)[f"average/{name}"]
    for step in range(2, STEPS + 1):
        decay = min(0.9, (1 + step) / (10 + step))
        expected = decay * expected + (1 - decay) * weights(run_folder, step)[name]
    np.testing.assert_allclose(weights(run_folder, STEPS)[f"average/{name}"], expected, atol=1e-6)


def edit_weights(run_folder, step, changes):
    path = checkpoints.checkpoint_path(run_folder, step)
    state, slots = checkpoints.read_state(path), checkpoints.read_tensors(path, "optimizer")
    edited = weights(run_folder, step) | {name: np.float32(x) for name, x in changes.items()}
    shutil.rmtree(path)
    checkpoints.write_checkpoint(run_folder, state, edited, slots)


def test_the_average_is_what_is_scored(runs, world, tmp_path):
    source = runs / "classifier" / "one"
    # Averaged weights that always answer "cat", whatever the trained ones say.
    copy = shutil.copytree(source, tmp_path / "run")
    edit_weights(
        copy, STEPS, {"average/head/classes/bias": [1e6, 0], "head/classes/bias": [0, 1e3]}
    )
    train(tiny_request(runs / "classes", copy, *FEATURES["classifier"], "train.steps=7"), world)
    for scores in (records(copy, "val")[-1], score_run(copy, None, False, {}, world)):
        assert [each["top1"] for each in scores["classes"].values()] == [1, 0]


def test_a_quantised_run_starts_from_a_float_runs_average(runs, world, tmp_path):
    source = runs / "classifier" / "one"
    only_head = [f"model.init_from={source}", "model.trainable=[head]", "train.steps=3"]
    settings = *FEATURES["classifier"], *QUANTISED, *only_head
    train(tiny_request(runs / "classes", tmp_path, *settings), world)
    before, after = weights(source, STEPS), weights(tmp_path, 3)
    assert (after["backbone/stem/kernel"] == before["average/backbone/stem/kernel"]).all()
    assert (after["head/classes/kernel"] != before["average/head/classes/kernel"]).any()
    assert after["backbone/stem/reach"][1] > 0 and after["quantisation/steps"] == 3
