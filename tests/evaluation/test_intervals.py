"""The intervals of scores, and the comparison of two models."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import mask as coco_mask
from scipy import stats

from hvd_detect.data.formats.builder import SplitBuilder
from hvd_detect.evaluation.comparing import Comparer
from hvd_detect.evaluation.metrics.coco import coco_rescorer, coco_scores
from hvd_detect.evaluation.results_file import score_results
from hvd_detect.evaluation.scores import classifier_scores, detector_scores
from hvd_detect.evaluation.tables import comparison, score_table
from hvd_detect.inference.prediction import Prediction
from hvd_detect.runs.folder import noise
from tests.evaluation.simulation import Detector, simulate, split_of
from tests.evaluation.test_against_pycocotools import generated
from tests.sample_data import write_json


def objects_of(example):
    columns = zip(example.boxes, example.labels, example.crowd.tolist(), strict=True)
    return [{"box": box, "label": label, "crowd": crowd} for box, label, crowd in columns]


@settings(max_examples=10)
@given(st.integers(0, 99), st.lists(st.integers(0, 3), min_size=6, max_size=6).filter(any))
def test_a_resample_scores_what_its_images_would_as_a_split(seed, copies):
    split, predictions = simulate(Detector(classes=2, objects=6), 6, seed)
    split.examples.objects.crowd[::7] = True
    drawn = np.arange(6).repeat(copies)
    repeated = split_of([objects_of(split.examples[image]) for image in drawn])
    expected = coco_scores(repeated, [predictions[image] for image in drawn])
    found = coco_rescorer(split, predictions)(np.array([copies], np.float32))
    for key, (value,) in found.items():
        # A recall of exactly 7/20 falls just short of pycocotools' 0.35, which is rounded up.
        assert value == pytest.approx(expected.get(key, np.nan), abs=0.011, nan_ok=True)


@pytest.mark.lengthy
@pytest.mark.parametrize(("images", "copies", "widest"), [(30, 1, 1.5), (12, 4, 2.2)])
def test_the_interval_holds_the_true_ap_nine_times_in_ten_and_is_not_much_wider(
    images, copies, widest
):
    """Twelve images cannot rule out that a quarter of all fail, so their interval is wider."""
    many, predictions = simulate(Detector(), 4000, seed=10**6)
    truths = coco_rescorer(many, predictions)(np.ones((1, 4000), np.float32))
    drawn = [coco_scores(*simulate(Detector(), images, seed, copies)) for seed in range(120)]
    for key, (truth,) in truths.items():
        low, high = np.array([scores["intervals"][key] for scores in drawn]).T
        assert np.mean((low <= truth) & (truth <= high)) >= 0.9
        assert np.mean(high - low) < widest * 2 * 1.96 * np.std([scores[key] for scores in drawn])


def test_twins_count_as_one_image():
    split, predictions = simulate(Detector(), 20, seed=0, copies=6)
    alone = noise(coco_scores(*simulate(Detector(), 20, seed=0)))
    assert noise(coco_scores(split, predictions)) == pytest.approx(alone, rel=0.2)
    assert noise(coco_scores(replace(split, twin_groups=None), predictions)) < alone / 2
    one_clip = replace(split, twin_groups=np.zeros(120, int))
    assert coco_scores(one_clip, predictions)["intervals"]["bbox/AP"] == [0, 1]


def test_many_objects_in_few_images_do_not_rule_out_images_that_fail():
    boxes = np.array([[30 * n, 0, 30 * n + 20, 20] for n in range(10)], float)
    split = split_of([[{"box": box} for box in boxes]] * 30)
    perfect = Prediction(boxes, np.ones(10), np.zeros(10, int), [])
    exact = stats.binomtest(30, 30).proportion_ci()
    assert coco_scores(split, [perfect] * 30)["intervals"]["bbox/AP"] == pytest.approx(exact)


@pytest.mark.parametrize(
    "objects", [[1], [0], [0, 0], [1, 0], [0, 0, 1]], ids=lambda each: "".join(map(str, each))
)
def test_tiny_splits_give_strict_json(objects):
    box = [0.0, 0.0, 20.0, 20.0]
    split = split_of([[{"box": box}] * count for count in objects])
    split = replace(split, has_twin_in_training=np.array(objects, bool))
    predictions = [Prediction(np.array([box]), np.ones(1), np.zeros(1, int), [])] * len(objects)
    scores = detector_scores(split, predictions, 100) | {"val_checksum": 1}
    comparer = Comparer()
    rescore = coco_rescorer(split, predictions)
    comparer.compare("first", scores, split, rescore)
    scores["comparison"] = comparer.compare("second", scores, split, rescore)
    assert json.loads(json.dumps(scores, allow_nan=False)) == scores
    assert bool(scores["intervals"]) == (len(objects) > 1 and any(objects))
    assert "all classes" in score_table(scores)
    assert "more than the noise" not in comparison({"second": scores})


def classified(is_right):
    builder = SplitBuilder("val")
    for index in range(len(is_right)):
        builder.add_class(builder.add_image(str(index), f"{index}.png", (9, 9)), index % 2)
    predictions = [
        Prediction(np.zeros((1, 4)), np.ones(1), np.array([(index + (not right)) % 2]), [])
        for index, right in enumerate(is_right)
    ]
    return builder.finish(("cat", "dog"), {}, lambda *_: ("val", "")), predictions


@pytest.mark.parametrize(("right", "images"), [(150, 200), (30, 30), (0, 12)])
def test_a_classifiers_interval_is_near_the_exact_binomial_one(right, images):
    scores = classifier_scores(*classified(np.arange(images) < right))
    exact = stats.binomtest(right, images).proportion_ci()
    assert scores["intervals"]["top1"] == pytest.approx(exact, abs=0.012)


def test_masks_and_keypoints_have_intervals_whatever_the_order_of_the_files(tmp_path):
    data, results = generated(1, 12, 2, 5, 8, masks=True)
    data["categories"][0]["keypoints"] = data["categories"][1]["keypoints"] = ["a"]
    for number, each in enumerate([*data["annotations"], *results]):
        each["keypoints"] = [*each["bbox"][:2], 2]
        if "score" in each:
            rle = coco_mask.frPyObjects(each["segmentation"], 200, 200)[0]
            each["segmentation"] = rle | {"counts": rle["counts"].decode()}
            each["score"] += number * 1e-6
    file = write_json(tmp_path / "found.json", results)
    scores = score_results(file, str(write_json(tmp_path / "a.json", data)))
    data["images"].reverse()
    reversed_order = score_results(file, str(write_json(tmp_path / "b.json", data)))
    for kind, name in itertools.product(("bbox", "segm", "keypoints"), ("AP", "AP50")):
        key = f"{kind}/{name}"
        low, high = scores["intervals"][key]
        assert 0 <= low < scores[key] < high <= 1
        assert reversed_order["intervals"][key] == pytest.approx([low, high])
        assert f"{low:.3f}-{high:.3f}" in score_table(scores)


def test_a_comparison_sees_a_small_steady_loss_and_not_a_chance_one():
    split, first = simulate(Detector(), 60, seed=0)
    random = np.random.default_rng(0)
    models = {
        "first": first,
        "same": first,
        "steady": [found._replace(boxes=found.boxes + 1.5) for found in first],
        "chance": [
            found._replace(scores=found.scores + random.normal(0, 0.01, len(found.scores)))
            for found in first
        ],
    }
    comparer = Comparer()
    records = {}
    for name, predictions in models.items():
        record = records[name] = detector_scores(split, predictions, 100) | {"val_checksum": 1}
        if found := comparer.compare(name, record, split, coco_rescorer(split, predictions)):
            record["comparison"] = found
    same, steady, chance = (records[name]["comparison"]["bbox/AP"] for name in list(models)[1:])
    assert same == {"difference": 0, "interval": [0, 0], "is_clear": False}
    # Unpaired intervals would not show this loss.
    assert steady["is_clear"] and -noise(records["first"]) < steady["difference"] < 0
    assert chance["difference"] and not chance["is_clear"]
    table = comparison(records)
    assert "steady is worse than first by more than the noise" in table
    assert "chance and first are within the noise" in table
    other_data = records["same"] | {"val_checksum": 2}
    assert comparer.compare("other", other_data, split, coco_rescorer(split, first)) is None
