"""The COCO recipes' losses are torchvision's, on the same weights and image. Public names only."""

import json

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from hvd_detect import api
from tests.released import torchvision_losses as reference
from tests.released.first_steps import eagerly
from tests.sample_data import write_json

SETTINGS = {
    **{"model.backbone": "resnet18", "model.weights": "none", "model.norm": "frozen"},
    **{"model.frozen_stages": 5, "model.pyramid.channels": reference.CHANNELS},
    **{"model.anchors.size": reference.ANCHOR_SIZE, "model.anchors.ratios": reference.RATIOS},
    **{"model.anchors.scales": [1], "model.anchors.offset": 0, "model.rpn.object_share": 1},
    **{"model.rpn.proposals": reference.PROPOSALS, "model.box_head.width": reference.CHANNELS},
    **{"data.size": reference.WIDTH, "data.short_side": reference.HEIGHT, "data.holdout": 0},
    **{"data.augment.scale": [1, 1], "data.augment.flip": 0, "train.precision": "float32"},
    **{"train.steps": 1, "train.global_batch": 1},
}


def write_data(folder):
    Image.fromarray(reference.picture()).save(folder / "a.png")
    image = {"id": 1, "file_name": "a.png", "height": reference.HEIGHT, "width": reference.WIDTH}
    annotations = [
        {"image_id": 1, "category_id": label, "bbox": [x0, y0, x1 - x0, y1 - y0]}
        for label, (x0, y0, x1, y1) in zip(reference.LABELS, reference.BOXES, strict=True)
    ]
    categories = [{"id": label, "name": name} for label, name in enumerate(["ant", "bee", "cow"])]
    content = {"images": [image], "annotations": annotations, "categories": categories}
    return write_json(folder / "train.json", content)


def replace_weights(checkpoint):
    shapes = {name: x.shape for name, x in load_file(checkpoint / "weights.safetensors").items()}
    weights = {name: reference.generated(name, shape) for name, shape in shapes.items() if shape}
    # The moving mean of matches. At zero, the first step divides by its own, as torchvision does.
    weights |= {name: np.zeros((), np.float32) for name, shape in shapes.items() if not shape}
    save_file(weights, checkpoint / "weights.safetensors")
    state = json.loads((checkpoint / "state.json").read_text())
    write_json(checkpoint / "state.json", state | {"crc32": {}})


@pytest.mark.parametrize("name", ["retinanet", "faster_rcnn"])
def test_each_loss_term_is_torchvisions(name, tmp_path):
    expected = json.loads(reference.LOSSES.read_text())[name]
    settings = SETTINGS | {"model.rpn.samples": expected.get("sampled_anchors", 256)}
    config, data = f"{name}_r50_coco", write_data(tmp_path)
    with eagerly():
        source = api.train(config, data, tmp_path / "source", settings)
        replace_weights(source / "checkpoints" / "step-00000001")
        run = api.train(config, data, tmp_path / "run", settings | {"model.init_from": source})
    record = json.loads((run / "metrics.jsonl").read_text())
    found = {term: record[f"loss/{term}"] for term in expected["terms"]}
    print({term: f"{abs(found[term] / x - 1):.0e}" for term, x in expected["terms"].items()})
    assert found == pytest.approx(expected["terms"], rel=2e-5)
