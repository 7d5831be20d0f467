"""Our scores are those of pycocotools, at a cost that follows the detections alone."""

import contextlib
import io
import json
import os
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from hvd_detect.data.keypoints import COCO_SIGMAS
from hvd_detect.errors import InputError
from hvd_detect.evaluation.results_file import score_results
from tests.sample_data import write_coco, write_json

NAMES = "AP AP50 AP75 AP_small AP_medium AP_large AR1 AR10 AR AR_small AR_medium AR_large"
SIDE = 200


def generated(seed, images, classes, objects, detections, masks=False, grid=8):
    """On a grid and with few scores, so that overlaps and scores often tie."""
    random, truths, results = np.random.default_rng(seed), [], []

    def entry(image, box, label):
        x, y, w, h = box = [float(each) for each in box]
        polygon = {"segmentation": [[x, y, x + w, y, x + w / 2, y + h]]} if masks else {}
        return {"image_id": image, "category_id": int(label), "bbox": box} | polygon

    for image in range(images):
        boxes = grid * np.hstack(
            random.integers([[[0]], [[1]]], [[[40 // grid]], [[140 // grid]]], (2, objects, 2))
        )
        labels = random.integers(classes, size=objects)
        for box, label in list(zip(boxes, labels, strict=True))[: random.integers(objects + 1)]:
            more = {
                "id": len(truths) + 1,
                "area": float(box[2] * box[3]),
                "iscrowd": int(random.random() < 0.15),
            }
            truths.append(entry(image, box, label) | more)
        near = random.integers(objects, size=detections)
        moved = boxes[near] + grid * random.integers(0, 2, (detections, 4))
        said = np.where(
            random.random(detections) < 0.7, labels[near], random.integers(classes, size=detections)
        )
        for box, label, score in zip(
            moved, said, random.integers(1, 200 // grid, detections), strict=True
        ):
            results.append(entry(image, box, label) | {"score": int(score) / 200})
    listed = [
        {"id": n, "file_name": f"{n}.jpg", "height": SIDE, "width": SIDE} for n in range(images)
    ]
    categories = [{"id": n, "name": str(n)} for n in range(classes)]
    return {"info": {}, "images": listed, "categories": categories, "annotations": truths}, results


def by_pycocotools(data, results, kind):
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(data)
        scorer = COCOeval(truth, truth.loadRes(str(results)), kind)
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    return scorer.stats.tolist()


def twelve(scores, kind):
    return [scores.get(f"{kind}/{name}", -1) for name in NAMES.split()]


@given(st.integers(0, 2**32), st.integers(1, 3), st.sampled_from([3, 12, 130]), st.booleans())
def test_the_twelve_numbers_are_those_of_pycocotools(tmp_path_factory, seed, classes, count, masks):
    folder, kind = tmp_path_factory.getbasetemp(), "segm" if masks else "bbox"
    data, results = generated(seed, 4, classes, 9, count, masks)
    for each in results if masks else ():
        # With a box beside it, pycocotools would take the box's area for the mask's.
        rle = coco_mask.frPyObjects(each["segmentation"], SIDE, SIDE)[0]
        each["segmentation"] = rle | {"counts": rle["counts"].decode()}
        del each["bbox"]
    data, results = (
        write_json(folder / "data.json", data),
        write_json(folder / "found.json", results),
    )
    ours = twelve(score_results(results, str(data), 100), kind)
    assert ours == pytest.approx(by_pycocotools(data, results, kind), abs=1e-14)


@given(st.integers(0, 2**32), st.sampled_from([3, 12, 50]))
def test_the_keypoint_scores_are_those_of_pycocotools(tmp_path_factory, seed, count):
    (data, results), random = generated(seed, 4, 1, 6, count), np.random.default_rng(seed)
    data["categories"][0]["keypoints"], places = list(COCO_SIGMAS), random.random((17, 2))
    for each in [*data["annotations"], *results]:
        x, y, w, h = each["bbox"] if "id" in each else each.pop("bbox")
        seen = random.integers(0, 3, 17) * (random.random() < 0.8) if "id" in each else np.ones(17)
        points = (np.array([x, y]) + places * [w, h] + random.normal(0, 2, (17, 2))).round()
        marks = np.column_stack([points, seen]) * (seen > 0)[:, None]
        each |= {"keypoints": marks.ravel().tolist(), "num_keypoints": int((seen > 0).sum())}
    folder = tmp_path_factory.getbasetemp()
    data, results = write_json(folder / "a.json", data), write_json(folder / "b.json", results)
    scores = score_results(results, str(data))
    names = ["AP", "AP50", "AP75", "AP_medium", "AP_large", "AR"]
    expected = by_pycocotools(data, results, "keypoints")[:6]
    assert [scores.get(f"keypoints/{x}", -1) for x in names] == pytest.approx(expected, abs=1e-12)


def test_memory_does_not_grow_with_images_times_classes(tmp_path):
    data, results = generated(0, 1000, 1200, 2, 3)
    files = (
        write_json(tmp_path / "found.json", results),
        str(write_json(tmp_path / "data.json", data)),
    )
    tracemalloc.start()
    try:
        assert score_results(*files, 100)["bbox/AP"] > 0
        # The table of precisions takes 39 MB, and is copied once to average it.
        assert tracemalloc.get_traced_memory()[1] < 70e6
    finally:
        tracemalloc.stop()


def test_results_may_come_through_a_pipe(tmp_path):
    data = write_coco(tmp_path, [(48, 64)] * 3)
    found = [each | {"score": 1} for each in json.loads(data.read_text())["annotations"]]
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[json.dumps(found)], daemon=True).start()
    assert score_results(pipe, str(data), 100)["bbox/AP"] == pytest.approx(1)


def test_a_polygon_far_outside_its_image_is_refused_before_it_is_drawn(tmp_path):
    result = {"image_id": 1, "category_id": 1, "score": 1, "segmentation": [[0, 0, 1e8, 0, 9, 9]]}
    results, data = write_json(tmp_path / "r.json", [result]), write_coco(tmp_path, [(48, 64)] * 2)
    with pytest.raises(InputError, match=r"result 1: its polygon reaches 1e\+08"):
        score_results(results, str(data), 100)
