"""Trains a few steps on one rank, on two, and on two and then one, and compares the runs."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from hvd_detect.training.job import train
from tests.launching import records, tiny_request, train_arguments, weights

STEPS = 6
UNEQUAL = "train.batch_per_rank=[4,2]"


def two_rank_job(data, output, *settings):
    """The job of tests/jobs.py that trains on two ranks, with four images and with two."""
    return ["train", *train_arguments(data, output, f"train.steps={STEPS}", UNEQUAL, *settings)]


def train_on_one_rank(data, folder, settings, world):
    """Beside the run `two` in that folder, trains `one`, and `resumed` from halfway through it."""
    settings = [f"train.steps={STEPS}", *settings]
    train(tiny_request(data, folder / "one", *settings), world)
    resumed = shutil.copytree(folder / "two", folder / "resumed")
    for step in range(4, STEPS + 1):
        shutil.rmtree(resumed / "checkpoints" / f"step-{step:08d}")
    # It then takes passes of four images, or under a sync norm one of six.
    train(tiny_request(data, resumed, *settings, UNEQUAL), world)


def kind_of(name):
    if name.startswith("average/"):
        return "averages" if kind_of(name.removeprefix("average/")) == "weights" else None
    kinds = {"mean": "statistics", "variance": "statistics", "reach": "ranges"}
    kinds |= {"mean_matches": "matches", "steps": "steps"}
    return kinds.get(name.rpartition("/")[2], "weights")


def assert_learns_what_one_rank_learns(folder, way, tolerance=3e-5):
    """Compares the run `way` with `one`. Returns the kinds of variables that have moved."""
    reference = folder / "one"
    expected = [line["loss"] for line in records(reference)]
    lines = records(folder / way)
    losses = [line["loss"] for line in lines]
    last = weights(reference, STEPS)

    def distance(values, kind):
        names = [name for name in last if kind_of(name) == kind]
        return np.sqrt(sum(np.square(values[name] - last[name]).sum() for name in names))

    errors = {}
    for kind in set(map(kind_of, last)) - {None}:
        error = distance(weights(folder / way, STEPS), kind)
        moved = distance(weights(reference, 1), kind)
        if moved or error:
            errors[kind] = float(error / moved)
    print(f"worst loss {abs(np.divide(losses, expected) - 1).max():.1e}", errors)
    # Measured: 2e-7 in a loss, and 1e-6 in the rest.
    assert losses == pytest.approx(expected, rel=5e-6)
    assert max(errors.values()) < tolerance
    assert {"weights", "averages"} <= errors.keys()
    later_ranks = 1 if way == "resumed" else 2
    assert [line["world_size"] for line in lines] == [2] * 3 + [later_ranks] * 3
    return errors.keys()


def assert_checkpoints_are_alike(folder):
    for name in ("weights.safetensors", "optimizer.safetensors"):
        one, two = (folder / way / f"checkpoints/step-{STEPS:08d}" / name for way in ("one", "two"))
        assert load_file(one).keys() == load_file(two).keys()
        assert one.stat().st_size == two.stat().st_size
