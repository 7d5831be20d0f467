"""DETR, D-FINE and DINOv2 in each of their formats, against the model itself."""

import re
from functools import partial

import numpy as np
import pytest

from hvd_detect.models.model import build_model
from hvd_detect.nn.scope import values_of
from hvd_detect.runs.checkpoints import Progress, State
from hvd_detect.runs.stored_model import StoredModel
from hvd_detect.serving.exported import Exported
from hvd_detect.serving.exporting import export
from tests.launching import tiny_config

MODELS = {
    "detr": ["model.type=detr"],
    "dfine": ["model.type=dfine", "model.backbone=hgnet_v2_b0", "model.backbone_width=64"],
    "dinov2": [
        "model.type=gfl",
        "model.backbone=dinov2_small",
        "model.backbone_width=64",
        "model.detections.vote=true",
        "model.gfl.zooms=[1,1.5]",
        "model.gfl.mirror=true",
    ],
}
SUFFIXES = {"saved_model": "", "onnx": ".onnx", "litert": ".tflite"}
CASES = [("detr", "saved_model"), ("detr", "onnx"), *(("dfine", x) for x in SUFFIXES)]


@pytest.mark.lengthy
@pytest.mark.parametrize(("name", "format"), [*CASES, ("dinov2", "litert"), ("dinov2", "onnx")])
def test_an_export_gives_the_models_own_answers(
    name, format, dataset, tmp_path, capsys, monkeypatch
):
    # Shrinking rounds a few pixels the other way, which this bound leaves no room for.
    monkeypatch.setattr("hvd_detect.serving.self_check._large_and_textured", lambda x, _: x)
    settings = "model.norm=frozen", "model.dfine.norm=frozen", "data.stretch=true"
    config, random = tiny_config(*MODELS[name], *settings), np.random.default_rng(0)
    weights = values_of(build_model(config.model, 2).variables)
    # A layer that starts at zero would hide its faults.
    weights = {
        k: v + random.normal(0, 0.02, v.shape).astype(np.float32) for k, v in weights.items()
    }
    state = State(Progress(), config, ("cat", "dog"), {}, None, None, "boxes")
    target = Exported(format, tmp_path / f"model{SUFFIXES[format]}")
    export(StoredModel(name, state, partial(dict, weights)), target, str(dataset / "val"))
    difference = re.search(r"by up to (\d(\.\d+)?(e-\d+)?)", capsys.readouterr().out)[1]
    assert float(difference) < 1e-4
