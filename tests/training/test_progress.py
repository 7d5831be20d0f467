"""What a run shows of how it is going, and early stopping."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvd_detect.config.schema import Config
from hvd_detect.errors import InputError
from hvd_detect.evaluation.optional_outputs import NO_OPTIONAL_OUTPUTS
from hvd_detect.evaluation.watching import watch
from hvd_detect.nn.scope import Scope
from hvd_detect.runs.folder import main_score, stops_early
from hvd_detect.system.memory import PeakMemory
from hvd_detect.training.job import train
from hvd_detect.training.logging.reporting import advice, memory_used, size_and_start
from hvd_detect.training.planning.plan import make_plan
from hvd_detect.training.schedule import evaluation_interval
from tests.launching import SMALL_GRAPH, records, tiny_request


def evaluations(*scores):
    return [
        {"kind": "val", "step": 10 * n, "bbox/AP": score, "bbox/AP50": 1.5 * score}
        for n, score in enumerate(scores, 1)
    ]


@given(st.integers(1, 10**6), st.integers(1, 512), st.integers(0, 10**4))
def test_a_run_is_scored_ten_times_unless_that_is_costly(steps, batch, val_images):
    interval = evaluation_interval(steps, batch, val_images)
    count = -(-steps // interval)
    assert count <= 10 and interval * batch >= 2 * val_images
    assert count == 10 or steps < 200 or steps * batch < 20 * val_images + 10 * batch


@pytest.mark.parametrize(
    ("scores", "stops"),
    [((0.1, 0.3, 0.2), False), ((0.1, 0.3, 0.2, 0.3), True), ((0.3, 0.2, 0.4, 0.3), False)],
)
def test_patience_counts_the_evaluations_since_the_best(scores, stops):
    assert stops_early(evaluations(*scores), 10 * len(scores), 2) == stops
    assert not stops_early(evaluations(*scores), 10 * len(scores), None)


@pytest.mark.parametrize(
    ("scores", "words"),
    [
        (
            (0.1, 0.3, 0.4, 0.45),
            "still rising. For a higher one, run the same command with train.e",
        ),
        ((0.0, 0.02, 0.05, 0.1), "is poor"),
        ((0.3, 0.5, 0.45, 0.4), "higher at step 20"),
        ((0.3, 0.5, 0.5, 0.51), None),
        ((0.5,), None),
    ],
)
def test_the_closing_line_says_what_to_try(scores, words):
    found = advice(evaluations(*scores), Config(), stopped_early=False)
    assert found is None if words is None else words in found


@pytest.mark.parametrize(("steps", "advised"), [(2, 100), (30, 120), (500, 1000)])
def test_a_longer_run_that_is_advised_has_enough_steps_to_learn(steps, advised):
    (poor,) = evaluations(0.0)
    config = replace(Config(), train=replace(Config().train, epochs=None, steps=steps))
    assert f"train.steps={advised} " in advice([poor | {"step": steps}], config, False)


@pytest.mark.parametrize("scores", [(0.3, 0.5, 0.45, 0.44), (0.3, 0.42, 0.45, 0.48)])
def test_the_closing_line_does_not_react_to_noise(scores):
    def line(margin):
        *earlier, last = evaluations(*scores)
        last["intervals"] = {"bbox/AP": [scores[-1] - margin, scores[-1] + margin]}
        return advice([*earlier, last], Config(), stopped_early=False)

    assert line(0.05) and not line(0.07)


def test_parameters_are_counted_without_statistics_and_memory_by_its_peak():
    scope = Scope().child("conv")
    scope.add("kernel", (100, 20), 0.0)
    scope.add("bias", (20,), 0.0, trainable=False)
    for name, shape in {"mean": (20,), "variance": (20,), "positives": ()}.items():
        scope.add_moving(name, shape, 0.0)
    assert size_and_start(scope.store.variables, 0).startswith("2,020 parameters, 2,000 of them")
    peaks = [PeakMemory(2 * 10**9, 10**9), PeakMemory(10**9, 7 * 10**9)]
    assert memory_used(peaks) == "a peak of 2.0 GB of RAM, and 7.0 GB of GPU memory, for one rank"


@pytest.mark.lengthy
def test_a_line_has_the_mean_loss_and_a_stopped_run_stays_stopped(dataset, world, tmp_path, capsys):
    def run(name, *overrides):
        # At this rate, no score changes.
        still = "optimizer.learning_rate=1e-12", "train.eval_every=2", "train.patience=2"
        train(tiny_request(dataset, tmp_path / name, *SMALL_GRAPH, *still, *overrides), world)
        return records(tmp_path / name)

    each = run("each")
    assert [line["step"] for line in records(tmp_path / "each", "val")] == [2, 4, 6]
    printed = capsys.readouterr().out
    assert "step 6: stopped early" in printed and "train.patience=none in a new --output" in printed
    assert re.search(r"^\d\d:\d\d:\d\d  step +3/", printed, re.MULTILINE)
    assert "parameters" in printed and "in total for this job" in printed
    is_above_zero = main_score(records(tmp_path / "each", "val")[0]) > 0
    assert printed.count("* new best") == is_above_zero
    assert run("each") == each and len(each) == 6
    watch(tmp_path / "each", None, {}, NO_OPTIONAL_OUTPUTS, 60, world, (watched := []).append)
    assert [line["step"] for line in watched] == [6]

    shutil.copytree(tmp_path / "each", tmp_path / "some")
    for step in range(2, 7):
        shutil.rmtree(tmp_path / "some" / "checkpoints" / f"step-{step:08d}")
    some = run("some", "train.log_every=6", "train.patience=none")
    assert [line["step"] for line in some] == [1, 2, 6, 10]
    for key in ("loss", "loss/class"):
        assert some[2][key] == pytest.approx(np.mean([line[key] for line in each[2:]]), rel=1e-5)


def test_patience_without_scores_is_refused(dataset, world, tmp_path):
    with pytest.raises(InputError, match="needs scores"):
        make_plan(tiny_request(dataset, tmp_path, "train.patience=2"), world.placements)
