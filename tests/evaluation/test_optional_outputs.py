import shutil
import threading

import numpy as np
import pytest
from PIL import Image

from hvd_detect.errors import RunError
from hvd_detect.evaluation.optional_outputs import NO_OPTIONAL_OUTPUTS, OptionalOutputs, Scored
from hvd_detect.evaluation.report.plots import confusion
from hvd_detect.evaluation.watching import watch
from hvd_detect.inference.prediction import Prediction
from hvd_detect.runs.folder import read_records
from tests.launching import records
from tests.sample_data import make_split

A, B, C, HARD, NOTHING = ([x, 0, x + 10, 10] for x in range(0, 100, 20))
SPLIT = make_split(
    "a.png", (20, 100), [*({"box": x} for x in (A, B, C)), {"box": HARD, "difficult": True}]
)


def found(*boxes, labels=None):
    labels = np.array(labels or [0] * len(boxes), int)
    return [Prediction(np.reshape(boxes, (-1, 4)), 0.9 - np.arange(len(boxes)) / 20, labels, [])]


def test_vocs_map_by_hand(tmp_path):
    # A hit, an excused one, a repeat, a miss and a hit: precision 1 at 1/3, and 1/2 at 2/3.
    scores = OptionalOutputs(True, tmp_path).produce(
        Scored(SPLIT, found(A, HARD, A, NOTHING, B), {})
    )
    assert scores == pytest.approx({"voc/mAP": (1 + 0.5) / 3, "voc/mAP07": (4 + 3 * 0.5) / 11})
    assert [Image.open(path).width > 400 for path in tmp_path.iterdir()] == [True, True]
    assert OptionalOutputs(True, tmp_path).produce(Scored(SPLIT, found(), {})) == {
        "voc/mAP": 0,
        "voc/mAP07": 0,
    }


def test_the_confusion_matrix_counts_each_object_and_each_false_alarm_once():
    counts = confusion(SPLIT, found(A, A, B, HARD, NOTHING, labels=[0, 0, 1, 0, 1]), 0.4)
    assert counts.tolist() == [[1, 1, 1], [0, 0, 0], [1, 1, 0]]
    second_guess = confusion(SPLIT, found(A, A, labels=[1, 0]), 0.4)
    assert second_guess.tolist() == [[0, 1, 2], [0, 0, 0], [0, 0, 0]]


def test_watch_scores_checkpoints_as_they_come_and_ends_with_the_run(copy, tmp_path, world):
    last, shown = copy / "checkpoints" / "step-00000150", []
    later = shutil.move(last, tmp_path / "later")
    with pytest.raises(RunError, match="no new checkpoint"):
        watch(tmp_path / "absent", None, {}, NO_OPTIONAL_OUTPUTS, 0, world, shown.append)

    def show(record):
        if not shown:
            threading.Timer(0.5, shutil.move, [later, last]).start()
        shown.append(record)

    watch(copy, None, {}, NO_OPTIONAL_OUTPUTS, 60, world, show)
    assert [record["step"] for record in shown] == [125, 150]
    assert shown[-1]["segm/AP"] == records(copy, "val")[-1]["segm/AP"]
    assert read_records(copy, "watch.jsonl") == shown
