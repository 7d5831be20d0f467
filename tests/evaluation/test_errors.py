"""The split of the lost AP, and the best threshold."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvd_detect import evaluate
from hvd_detect.cli.opening import open_model
from hvd_detect.evaluation.report.plots import confusion
from hvd_detect.evaluation.results_file import score_results
from hvd_detect.evaluation.scores import detector_scores
from hvd_detect.evaluation.scoring import score_opened
from hvd_detect.inference.prediction import Prediction
from hvd_detect.runs.stored_model import StoredModel
from tests.launching import records
from tests.sample_data import SHARED, make_split, needs_shared

BOXES = np.array([[40 * n, 0, 40 * n + 20, 20] for n in range(20)], float)
LABELS, SCORES = np.arange(20) % 2, np.linspace(0.9, 0.5, 20)
OBJECTS = [{"box": box, "label": label} for box, label in zip(BOXES, LABELS, strict=True)]
SPLIT = make_split("a.png", (100, 800), OBJECTS)


def planted(kind):
    """Perfect detections, but for those of the first four objects."""
    boxes, labels, scores = BOXES.copy(), LABELS.copy(), SCORES
    if kind in ("wrong_class", "class_and_box"):
        labels[:4] = 1 - labels[:4]
    boxes[:4, 1::2] += {"poor_box": 10, "class_and_box": 10, "background": 60}.get(kind, 0)
    if kind == "missed":
        return Prediction(boxes[4:], scores[4:], labels[4:], [])
    if kind in ("duplicate", "background", "class_and_box"):
        # Beside the right ones.
        boxes, labels = np.r_[BOXES, boxes[:4]], np.r_[LABELS, labels[:4]]
        scores = np.r_[SCORES, SCORES[:4] - 0.001]
    return Prediction(boxes, scores, labels, [])


@pytest.mark.parametrize(
    "kind", ["wrong_class", "poor_box", "class_and_box", "duplicate", "background", "missed"]
)
def test_a_planted_fault_costs_all_that_is_lost_and_is_named(kind):
    scores = detector_scores(SPLIT, [planted(kind)], 100)
    lost = scores["errors"].pop(kind)
    assert lost > 0.1 and lost == pytest.approx(1 - scores["bbox/AP50"], abs=0.011)
    assert set(scores["errors"].values()) == {0}
    assert f'"{kind.replace("_", " ")}"' in scores["advice"]


def test_a_perfect_model_and_a_blind_one():
    perfect = detector_scores(SPLIT, [planted(None)], 100)
    assert perfect["f1"] == 1 and "No kind of error" in perfect["advice"]
    blind = detector_scores(SPLIT, [planted(None).where(np.arange(0))], 100)
    assert blind["errors"]["missed"] == 1 and "threshold" not in blind


def test_objects_found_with_low_scores_and_wrong_names_show_as_confused():
    found = [Prediction(BOXES, SCORES / 3, 1 - LABELS, [])]
    scores = detector_scores(SPLIT, found, 100)
    assert scores["errors"]["wrong_class"] == pytest.approx(1) and scores["f1"] == 0
    counts = confusion(SPLIT, found, scores["threshold"])
    assert counts.tolist() == [[0, 10, 0], [10, 0, 0], [0, 0, 0]]


@needs_shared
def test_the_split_is_that_of_the_tidecv_package():
    folder = SHARED / "coco-scoring"
    results = folder / "instances_val2014_fakebbox100_results.json"
    errors = score_results(results, str(folder / "instances_val2014_100.json"))["errors"]
    # What tidecv 1.0.1 gives, in points. It orders equal scores in another way.
    expected = [22.24604, 0.22789, 0, 0.01897, 0, 8.52357]
    assert [100 * each for each in errors.values()] == pytest.approx(expected, abs=0.005)


@given(st.lists(st.tuples(st.integers(1, 30), st.booleans()), min_size=1, max_size=20))
def test_no_threshold_has_a_better_f1_than_the_one_given(detections):
    scores, is_hit = np.array(detections).T / [[30], [1]]
    boxes = BOXES[: len(scores)] + (1 - is_hit[:, None]) * [0, 60, 0, 60]
    found = detector_scores(SPLIT, [Prediction(boxes, scores, LABELS[: len(scores)], [])], 100)
    is_cat = LABELS[: len(scores)] == 0
    for entry, chosen, objects in ((found, scores > 0, 20), (found["classes"]["cat"], is_cat, 10)):
        if not is_hit[chosen].any():
            assert "threshold" not in entry
            continue
        shown = [chosen & (scores >= x) for x in (entry["threshold"], *scores)]
        f1 = [2 * is_hit[x].sum() / (x.sum() + objects) for x in shown]
        assert entry["f1"] == pytest.approx(f1[0]) == max(f1)
        assert entry["precision"] == pytest.approx(is_hit[shown[0]].mean())
        assert entry["recall"] == pytest.approx(is_hit[shown[0]].sum() / objects)


def test_a_run_keeps_the_threshold_of_its_own_validation_data(copy, dataset, world, capsys):
    logged = records(copy, "val")[-1]["threshold"]
    assert StoredModel.of(copy).threshold == logged
    other = score_opened(open_model(copy), str(dataset / "train"), {}, world)["threshold"]
    assert other != logged == StoredModel.of(copy).threshold
    assert f"--threshold {other:g}" in capsys.readouterr().err
    # As in a run that was not scored in training.
    (copy / "metrics.jsonl").write_text("")
    assert StoredModel.of(copy).threshold is None
    score_opened(open_model(copy), None, {}, world)
    moved = StoredModel.of(copy).checkpoint.rename(copy.parent / "alone")
    assert StoredModel.of(moved).threshold == pytest.approx(logged)


def test_json_holds_the_threshold_and_the_errors(dataset, tmp_path, capsys):
    truth = json.loads((dataset / "val" / "annotations.json").read_text())["annotations"]
    (results := tmp_path / "r.json").write_text(json.dumps([x | {"score": 0.8} for x in truth[2:]]))
    evaluate.main(["--results", str(results), "--data", str(dataset / "val"), "--json"])
    scores = json.loads(capsys.readouterr().out)
    assert 0.7 < scores["threshold"] <= 0.8 and scores["recall"] == 1 - 2 / len(truth)
    assert max(scores["errors"], key=scores["errors"].get) == "missed"
