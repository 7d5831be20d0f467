"""What lies beside a checkpoint of the Object Detection API: graphs, label maps and a pipeline."""

import re

import pytest

from hvd_detect.data.formats.label_map import label_map_near
from hvd_detect.errors import InputError
from hvd_detect.od_api.zoo_model import Architecture, read_architecture
from hvd_detect.weights.pretrained.coco import COCO
from hvd_detect.weights.pretrained.opening import open_for_backbone
from hvd_detect.weights.pretrained.zoo import _classes
from tests.od_api.shared_files import OD_API, needs_od_api

GRAPH = 'node {\n  name: "item"\n  op: "Placeholder"\n}\n'
OTHER_FILES = {
    "graph.pbtxt": GRAPH,
    "tflite_graph.pbtxt": GRAPH * 10**5,
    "frozen_for_opencv.pbtxt": GRAPH,
    "pipeline.pbtxt": "# item { id: 1 }\nmodel { ssd { num_classes: 2 } }",
    "config.pbtxt": 'platform: "tensorflow_savedmodel"',
    "projector_config.pbtxt": "",
    "._label_map.pbtxt": "\0\5\x16\7",
}
LABEL_MAP = "# Pets\n\nitem{ id: 1 name: 'cat' }\nitem { id: 2 name: 'dog' }"
NINETY = Architecture({}, 90)


@pytest.fixture
def folder(tmp_path):
    (inner := tmp_path / "model [1]").mkdir()
    for name, text in OTHER_FILES.items():
        (inner / name).write_text(text)
    return inner


def test_a_graph_or_a_config_is_not_taken_for_a_label_map(folder):
    assert _classes(folder, NINETY) == COCO
    assert label_map_near(f"{folder}/train.record") is None


@pytest.mark.parametrize("name", ["label_map.pbtxt", "graphite.pbtxt", "zoo.pbtxt"])
def test_a_label_map_is_found_among_them_under_any_name(folder, name):
    (folder / name).write_text(LABEL_MAP)
    assert _classes(folder, NINETY) == {1: "cat", 2: "dog"}
    assert label_map_near(f"{folder}/train.record") == str(folder / name)


@pytest.mark.parametrize(
    ("name", "text"), [("pets.pbtxt", "Items { id: 1 name: 'cat' }"), ("label_map.pbtxt", "cat")]
)
def test_a_broken_label_map_is_reported_and_not_passed_over(folder, name, text):
    (folder / name).write_text(text)
    with pytest.raises(InputError, match="is not a label map"):
        _classes(folder, NINETY)


def test_two_label_maps_must_agree(folder):
    (folder / "a.pbtxt").write_text(LABEL_MAP)
    (folder / "b.pbtxt").write_text(LABEL_MAP.replace("dog", "fox"))
    with pytest.raises(InputError, match=r"a\.pbtxt and .*b\.pbtxt could each be the label map"):
        _classes(folder, NINETY)


def test_a_model_of_the_zoo_is_refused_as_a_backbones_weights(folder):
    (folder / "pipeline.config").write_text("model { ssd { num_classes: 2 } }")
    with pytest.raises(InputError, match=r"Give it to train, as model\.init_from"):
        open_for_backbone(str(folder))


@needs_od_api
@pytest.mark.parametrize("name", ["ssd_mobilenet_v1_coco", "faster_rcnn_inception_v2_coco"])
def test_an_archives_serving_threshold_is_not_the_models(name, tmp_path):
    text = (OD_API / "pipelines" / "tf1" / f"{name}.config").read_text()
    text, count = re.subn(r" score_threshold: \S+", " score_threshold: 0.300000011921", text)
    (tmp_path / "pipeline.config").write_text(text)
    settings = read_architecture(tmp_path / "pipeline.config").settings
    assert count == 1 and settings["model.detections.min_score"] == 0
