"""Training goes on while rank 0 writes a checkpoint or scores, and a plan needs no training."""

import json
import os
import threading
import time
from dataclasses import replace

import pytest

from hvd_detect.distributed import preemption
from hvd_detect.errors import RunError
from hvd_detect.inference.predictor import Predictor
from hvd_detect.runs import checkpoints
from hvd_detect.training.job import train
from hvd_detect.training.logging import recorder
from hvd_detect.training.logging.loggers import Logger
from hvd_detect.training.logging.reporting import Starvation
from hvd_detect.training.planning.plan import make_plan
from hvd_detect.training.step import replica
from tests.launching import (
    SMALL_GRAPH,
    TRAIN,
    records,
    run,
    tiny_request,
    train_arguments,
    weights,
)


@pytest.mark.lengthy
def test_steps_go_on_during_a_write_and_a_scoring_and_change_neither(
    dataset, world, tmp_path, monkeypatch
):
    went_on, steps_during = threading.Event(), []

    class Watcher(Logger):
        def step(self, record):
            if record["step"] == 3:
                went_on.set()

    def after_step_3(original):
        return lambda *arguments: (steps_during.append(went_on.wait(60)), original(*arguments))[1]

    settings = [*SMALL_GRAPH, "train.steps=4", "train.eval_every=2", "train.checkpoint_every=0"]
    train(tiny_request(dataset, tmp_path / "awaited", *settings, "train.patience=9"), world)
    for name in ("save_checkpoint", "score_model"):
        monkeypatch.setattr(recorder, name, after_step_3(getattr(recorder, name)))
    request = tiny_request(dataset, tmp_path / "run", *settings)
    train(replace(request, loggers=(Watcher(),)), world)

    assert steps_during == [True] * 4
    assert records(tmp_path / "run", "val") == records(tmp_path / "awaited", "val")
    saved, expected = weights(tmp_path / "run", 2), weights(tmp_path / "awaited", 2)
    assert all((saved[name] == value).all() for name, value in expected.items())
    modes = {path.stat().st_mode for path in tmp_path.glob("run/checkpoints/*/*")}
    assert len(modes) == 1


@pytest.mark.lengthy
def test_a_stop_during_an_evaluation_waits_for_its_checkpoint(
    dataset, world, tmp_path, monkeypatch
):
    write, predict = checkpoints.write_checkpoint, Predictor.predict_split

    def signalled(self, *arguments):
        monkeypatch.setattr(preemption, "_cause", "SIGTERM")
        held.append(preemption._held)
        return predict(self, *arguments)

    held = []
    monkeypatch.setattr(checkpoints, "write_checkpoint", lambda *x: (time.sleep(1), write(*x)))
    monkeypatch.setattr(Predictor, "predict_split", signalled)
    settings = [*SMALL_GRAPH, "train.eval_every=2", "train.checkpoint_every=0"]
    with pytest.raises(RunError, match="Step 3 is saved"):
        train(tiny_request(dataset, tmp_path, *settings), world)
    assert held == [True] and checkpoints.saved_steps(tmp_path) == [2, 3]
    assert [line["step"] for line in records(tmp_path, "val")] == [2]


@pytest.mark.lengthy
def test_a_stop_that_arrives_with_a_comparison_of_replicas_is_saved(
    dataset, world, tmp_path, monkeypatch
):
    class Stopper(Logger):
        def step(self, record):
            monkeypatch.setattr(preemption, "_cause", "SIGTERM")

    # As on a GPU, a step's flags are then read only when the comparison waits for that step.
    monkeypatch.setattr(replica, "runs_ahead", lambda _: True)
    settings = [*SMALL_GRAPH, "train.check_every=1", "train.checkpoint_every=0"]
    request = replace(tiny_request(dataset, tmp_path, *settings), loggers=(Stopper(),))
    with pytest.raises(RunError, match="Step 4 is saved"):
        train(request, world)
    assert checkpoints.saved_steps(tmp_path) == [4]


def test_a_write_that_fails_ends_the_run_soon(dataset, world, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(checkpoints, "write_checkpoint", full)
    settings = [*SMALL_GRAPH, "train.steps=900", "train.checkpoint_every=100"]
    with pytest.raises(RunError, match="No space left"):
        train(tiny_request(dataset, tmp_path, *settings), world)
    assert records(tmp_path)[-1]["step"] < 200


def test_a_run_that_starves_is_told_once():
    watch = Starvation(threads=2)
    lines = [(0.9, 20), (0.02, 20), (0.4, 20), (0.4, 20), (0.4, 60)]
    warnings = [watch.add(*line) for line in lines]
    assert [bool(each) for each in warnings] == [False, False, False, True, False]
    assert "40% of the time, with 2 cores" in warnings[3]


def test_a_dry_run_prints_the_plan_and_writes_nothing(dataset, tmp_path):
    settings = "train.batch_per_rank=2", "train.precision=bfloat16"
    printed = run(
        [*TRAIN, "--dry-run=64", *train_arguments(dataset, "run", *settings)], cwd=tmp_path
    )
    assert "batch 2 per rank x 64 = 128" in printed and "x 128/6 = 0.213" in printed
    assert "MB a step, in float16, as 4 buckets" in printed
    assert not any(tmp_path.iterdir())


def test_only_a_new_run_in_mixed_precision_sums_in_float16(copy, dataset, world, tmp_path):
    def chosen(folder, *settings):
        request = tiny_request(dataset, folder, *settings)
        request = replace(request, file=None) if folder == copy else request
        return make_plan(request, world.placements).config.train.allreduce_precision

    assert chosen(tmp_path / "new") == "float32"
    assert chosen(tmp_path / "new", "train.precision=bfloat16") == "float16"
    # As a release before this setting stored it.
    (copy / "config.yaml").unlink()
    for path in copy.glob("checkpoints/*/state.json"):
        state = json.loads(path.read_text())
        state["format_version"] = 1
        del state["config"]["train"]["allreduce_precision"]
        state["config"]["train"]["precision"] = "bfloat16"
        path.write_text(json.dumps(state))
    assert chosen(copy) == chosen(copy, "train.allreduce_precision=auto") == "float32"
