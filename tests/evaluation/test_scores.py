import json
import re
from types import SimpleNamespace

import numpy as np
import pytest

from hvd_detect.config.loading import make_config, parse_overrides
from hvd_detect.errors import InputError
from hvd_detect.evaluation.metrics.coco import coco_scores
from hvd_detect.evaluation.results_file import score_results
from hvd_detect.evaluation.scores import score_model
from hvd_detect.evaluation.tables import limit_warning, score_table
from hvd_detect.inference.prediction import Prediction
from tests.launching import EVALUATE, run
from tests.sample_data import SHARED, make_split, needs_shared, write_coco, write_json

A, B, ELSEWHERE = [0, 0, 10, 10], [20, 20, 60, 60], [80, 80, 90, 90]


def split_of(*objects):
    return make_split("a.png", (999, 999), objects)


def found(*boxes):
    """All cats, best first."""
    scores, labels = np.linspace(0.9, 0.5, len(boxes)), np.zeros(len(boxes), int)
    return [Prediction(np.reshape(boxes, (-1, 4)).astype(float), scores, labels, [])]


def test_precision_is_averaged_over_recall():
    split = split_of({"box": A}, {"box": B})
    scores = coco_scores(split, found(A, ELSEWHERE, B))
    assert scores["bbox/AP"] == pytest.approx((51 * 1 + 50 * 2 / 3) / 101)
    assert scores["classes"]["dog"] == {"objects": 0}
    assert re.search(r"cat +2 +0.835 +0.835\ndog +0 +- +-", score_table(scores))
    assert " 2.57405e-06 " in score_table(scores | {"threshold": 2.57405e-06, "f1": 0.1}) + " "
    assert coco_scores(split, found())["bbox/AP"] == 0


def test_a_crowd_excuses_what_lies_inside_it_and_a_difficult_object_only_itself():
    inside = [30, 30, 40, 40]
    crowd, difficult = (
        split_of({"box": A}, {"box": B, flag: True}) for flag in ("crowd", "difficult")
    )
    for split in (crowd, difficult):
        assert coco_scores(split, found(A))["bbox/AP"] == pytest.approx(1)
        assert coco_scores(split, found(B, A))["bbox/AP"] == pytest.approx(1)
    assert coco_scores(crowd, found(inside, A))["bbox/AP"] == pytest.approx(1)
    assert coco_scores(difficult, found(inside, A))["bbox/AP"] == pytest.approx(0.5)


def test_a_crowded_set_is_told_of_the_limit_and_can_lift_it():
    boxes = [[6 * i, 0, 6 * i + 5, 5] for i in range(150)]
    split = split_of(*({"box": box} for box in boxes))
    assert "50 of 150 objects cannot be found" in limit_warning(split, 100)
    assert coco_scores(split, found(*boxes))["bbox/AP"] == pytest.approx(67 / 101)
    assert limit_warning(split, 150) is None
    assert coco_scores(split, found(*boxes), limit=150)["bbox/AP"] == pytest.approx(1)


@pytest.mark.parametrize("make_id", [lambda n: n, lambda n: 0, lambda n: f"x{n}"])
def test_scores_do_not_depend_on_annotation_ids(make_id, tmp_path):
    path = write_coco(tmp_path, [(48, 64)] * 6)
    content = json.loads(path.read_text())
    for number, annotation in enumerate(content["annotations"]):
        annotation["id"] = make_id(number)
    results = write_json(tmp_path / "r.json", [a | {"score": 1} for a in content["annotations"]])
    scores = score_results(results, str(write_json(path, content)), 100)
    assert (scores["bbox/AP"], scores["segm/AP"]) == pytest.approx((1, 1))


def test_results_for_another_set_are_refused(tmp_path):
    result = {"image_id": 99, "category_id": 1, "score": 1, "bbox": A}
    results, data = write_json(tmp_path / "r.json", [result]), write_coco(tmp_path, [(48, 64)] * 2)
    with pytest.raises(InputError, match="result 1: image 99 is not in"):
        score_results(results, str(data), 100)


@needs_shared
@pytest.mark.parametrize("kind", ["bbox", "segm"])
def test_cocos_sample_results_get_their_published_scores(kind):
    folder = SHARED / "coco-scoring"
    results = folder / f"instances_val2014_fake{kind}100_results.json"
    data = folder / "instances_val2014_100.json"
    scores = json.loads(run([*EVALUATE, "--results", results, "--data", data, "--json"]))
    report = (folder / "val2014_fake_eval_res.txt").read_text().partition(f"type={kind}")[2]
    names = "AP AP50 AP75 AP_small AP_medium AP_large AR1 AR10 AR AR_small AR_medium AR_large"
    ours = [f"{scores[f'{kind}/{name}']:.3f}" for name in names.split()]
    assert ours == re.findall(r"\] = (\S+)", report)[:12]


def test_the_scorers_limit_is_the_models_unless_it_is_set():
    boxes = np.array([[x, 0, x + 1, 1] for x in range(0, 240, 2)], float)
    split = make_split("a.png", (9, 240), [{"box": box} for box in boxes])
    found = [Prediction(boxes, np.ones(120), np.zeros(120, int), [])]

    def recall(*overrides):
        state = SimpleNamespace(config=make_config(parse_overrides(overrides)), targets="boxes")
        return 120 * score_model(state, split, found)["bbox/AR"]

    assert recall() == recall("model.detections.limit=20") == pytest.approx(100)
    assert recall("model.detections.limit=300") == pytest.approx(120)
    assert recall("model.detections.limit=300", "scoring.limit=100") == pytest.approx(100)
