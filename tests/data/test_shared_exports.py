"""The sets of ../shared/data/exports, each in the shape that a tool or a public dataset has."""

import json
import re

import numpy as np
import pytest

from hvd_detect.data.images import load_picture
from tests.data.formats import look
from tests.sample_data import SHARED, needs_shared

EXPECTED = SHARED / "exports" / "expected.json"
CASES = json.loads(EXPECTED.read_text()) if EXPECTED.exists() else {"all": None}
# Either is right for it. The setting that its error names gives the reading.
REFUSED_AT_FIRST = {"yolo_box_and_landmarks": {"yolo_points": "landmarks"}}


@needs_shared
@pytest.mark.parametrize("name", CASES)
def test_each_export_is_read_rightly_or_refused_by_name(name):
    case = CASES[name]
    found = look(path := SHARED / "exports" / case["path"])
    if "splits" not in case or name in REFUSED_AT_FIRST:
        assert all(re.search(words, str(found.errors[0])) for words in case["refusal"])
        if "splits" not in case:
            return
        found = look(path, **REFUSED_AT_FIRST[name])
    assert found.errors == []
    counts = found.counts()
    assert {x: y | {"classes": sorted(y["classes"])} for x, y in counts.items()} == case["splits"]
    assert list(found.classes) == case.get("classes", ["cat", "dog"])
    wanted = case["box"]
    split = found.splits[wanted["split"]]
    example = next(each for each in split.examples if wanted["image"] in each.name)
    assert split.classes[example.labels[0]] == wanted["class"]
    np.testing.assert_allclose(example.boxes[0], wanted["xyxy"], atol=0.01)
    x0, y0, x1, y1 = wanted["xyxy"]
    red, green, _ = np.asarray(load_picture(example))[y0:y1, x0:x1].mean(axis=(0, 1))
    assert red > green + 100
    for word in case.get("warning", ()):
        assert word in " ".join(map(str, found.problems)).replace(str(path), "")
