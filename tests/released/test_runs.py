"""Runs that a release stored open whole, and go on as they would have. Public names only.

Each folder here is what a release wrote for its entry in RUNS, without the third step's checkpoint:
commit 1a97a48 wrote mask_rcnn, and 7335e8c the others. predictions.json is what 7335e8c found.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from hvd_detect import api
from tests.models.make_references import picture
from tests.sample_data import write_class_folders

HERE = Path(__file__).parent
NARROW = {"model.weights": "none", "model.backbone_width": 8, "model.pyramid.channels": 8}
BRIEF = {"train.steps": 3, "train.log_every": 1, "train.checkpoint_every": 2, "train.eval_every": 0}
PLAIN = {"data.size": 192, "data.augment.scale": [1, 1], "data.augment.colour": 0}
FROZEN = {"model.frozen_stages": 5, **NARROW, **BRIEF}
REGIONS = {"model.box_head.width": 8, "model.box_head.samples": 16}
FLOAT32 = {"train.precision": "float32", "data.size": 96}
STATEFUL = {"model.norm": "ghost", "model.ghost_size": 2, "optimizer.ema_decay": 0.9}
OWN_BACKBONE = {"model.backbone": "tests.released.own_network:build", "model.backbone_width": 64}
RUNS = {
    "mask_rcnn": ("mask_rcnn_r18_small", FROZEN | REGIONS | PLAIN | {"model.mask_head.samples": 4}),
    "faster_rcnn": ("faster_rcnn_r18_small", FROZEN | REGIONS | FLOAT32),
    "retinanet": (
        "retinanet_r18_small",
        NARROW | BRIEF | FLOAT32 | OWN_BACKBONE | {"model.retinanet.convolutions": 1},
    ),
    "ssd": ("ssd_r18_small", FROZEN | FLOAT32 | STATEFUL),
    "classifier": ("classifier_r18_small", FROZEN | FLOAT32 | {"data.holdout": 0}),
}


def data_for(name, folder):
    if name != "classifier":
        return "shapes"
    write_class_folders(folder / "classes", 24)
    return folder / "classes"


def records(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def best_three(run):
    """In an image that needs no resizing."""
    size = (144, 192) if run.name == "mask_rcnn" else (96, 96)
    pixels = np.tile(picture(), (2, 2, 1))[: size[0], : size[1]]
    found = api.load(run, {"model.detections.min_score": 0})(pixels, threshold=0)
    return [
        [x.category, x.score, *x.box, None if x.mask is None else x.mask.shape] for x in found[:3]
    ]


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("by_its_folder", [False, pytest.param(True, marks=pytest.mark.lengthy)])
def test_a_released_run_resumes_as_it_would_have(name, by_its_folder, tmp_path):
    run, released = shutil.copytree(HERE / name, tmp_path / "run"), records(HERE / name)
    config, settings = (run / "config.yaml", {}) if by_its_folder else RUNS[name]
    api.train(config, data_for(name, tmp_path), run, settings)
    assert records(run)[:2] == released[:2]
    for key in [key for key in released[2] if key.startswith("loss")]:
        # On another CPU, rounding may flip the choice of a proposal.
        limit = 0.02 if "rcnn" in name and "rpn" not in key else 1e-4
        assert records(run)[2][key] == pytest.approx(released[2][key], rel=limit)
    state = json.loads((run / "checkpoints" / "step-00000003" / "state.json").read_text())
    assert (state["format_version"], state["config"]["train"]["precision"]) == (1, "float32")
    before = json.loads((HERE / name / "checkpoints/step-00000002/state.json").read_text())
    assert state["config"]["optimizer"].items() >= before["config"]["optimizer"].items()


def test_a_released_run_takes_a_change_that_the_users_own_file_makes(tmp_path):
    run = shutil.copytree(HERE / "ssd", tmp_path / "run")
    (tmp_path / "mine.yaml").write_text("base: ssd_r18_small\noptimizer: {decay: linear}")
    api.train(tmp_path / "mine.yaml", "shapes", run, RUNS["ssd"][1] | {"optimizer.momentum": 0.8})
    state = json.loads((run / "checkpoints" / "step-00000003" / "state.json").read_text())
    found = [
        state["config"]["optimizer"][x] for x in ("type", "learning_rate", "decay", "momentum")
    ]
    assert found == ["adamw", 1e-3, "linear", 0.8]


@pytest.mark.parametrize("name", RUNS)
def test_a_released_run_predicts_what_it_did(name):
    expected = json.loads((HERE / "predictions.json").read_text())[name]
    for found, wanted in zip(best_three(HERE / name), expected, strict=True):
        assert (found[0], found[-1]) == (wanted[0], wanted[-1] and tuple(wanted[-1]))
        assert found[1:-1] == pytest.approx(wanted[1:-1], rel=1e-4, abs=1e-4)
