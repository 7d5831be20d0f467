"""Keypoints from the data to an exported file."""

import json
import sys

import numpy as np
import pytest

from hvd_detect import api
from hvd_detect.config.schema import DataConfig
from hvd_detect.data.dataset import load_dataset
from hvd_detect.evaluation.results_file import score_results
from hvd_detect.training.job import train
from tests.launching import LEARN, records, run, tiny_request
from tests.sample_data import KEYPOINTS

pytestmark = pytest.mark.lengthy
SETTINGS = [x for x in LEARN if "mask_rcnn" not in x] + ["model.type=keypoint_centernet"]
SETTINGS += ["model.centernet.giou_weight=5", "model.centernet.head_width=16"]
SETTINGS += ["train.steps=400", "train.eval_every=400", "scoring.sigmas=[0.1,0.1,0.1]"]


@pytest.fixture(scope="module")
def trained(posed, world, tmp_path_factory):
    train(tiny_request(posed, folder := tmp_path_factory.mktemp("posed"), *SETTINGS), world)
    return folder


def test_it_learns_left_from_right_through_flips(trained, photos):
    # The AP is 0.43 to 0.71, depending on the seed and on rounding.
    # If flips do not swap left and right, it is 0.02 to 0.21.
    assert records(trained, "val")[-1]["keypoints/AP"] > 0.3
    model, (path, (x0, y0, x1, y1)) = api.load(trained), next(iter(photos.items()))
    assert model.keypoints == tuple(KEYPOINTS)
    expected = [(x0 + 8, y0 + 8), (x1 - 8, y0 + 8), ((x0 + x1) / 2, y1 - 8)]
    np.testing.assert_allclose(model(path, 0.1)[0].keypoints[:, :2], expected, atol=14)


@pytest.mark.parametrize("format", ["saved_model", "onnx", "litert"])
def test_an_export_scores_as_its_run(trained, posed, format, tmp_path):
    suffix = {"saved_model": "", "onnx": ".onnx", "litert": ".tflite"}[format]
    path = api.export(trained, format, tmp_path / f"model{suffix}")
    found, logged = api.evaluate(path, posed / "val"), records(trained, "val")[-1]
    assert found["keypoints/AP"] == pytest.approx(logged["keypoints/AP"], abs=0.02)


def test_predict_writes_them_as_results_and_as_labels(trained, posed, tmp_path):
    command = [sys.executable, "-m", "hvd_detect.predict", trained, posed / "val"]
    run([*map(str, command), f"--output={tmp_path}", "--labels=yolo"])
    file, settings = tmp_path / "detections.json", {"scoring.sigmas": (0.1,) * 3}
    assert '"keypoints"' in json.dumps(json.loads(file.read_text()))
    assert score_results(file, str(posed / "val"), settings=settings)["keypoints/AP"] > 0.4
    drafts = load_dataset(DataConfig(path=str(tmp_path / "labels"), holdout=0), "keypoints").train
    assert drafts.skeleton.names == tuple(KEYPOINTS) and drafts.skeleton.mirrored == (1, 0, 2)
