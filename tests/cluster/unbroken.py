"""The run that every fault is measured against: one process, never interrupted."""

import numpy as np
import pytest

from hvd_detect.runs import checkpoints
from hvd_detect.training.planning.plan import make_plan
from hvd_detect.training.step.replica import Replica
from tests.launching import SMALL_GRAPH, records, tiny_request, train_arguments, weights

# At a constant rate, the weights after a step do not depend on the run's length. At a high one, a
# hundred steps would blow up the rounding of a sum until two sound runs differed.
ENDLESS = ["train.steps=100000", "optimizer.decay=none", "optimizer.learning_rate=3e-4"]
ENDLESS += ["train.checkpoint_every=0", "train.keep_checkpoints=3", *SMALL_GRAPH]


class Unbroken:
    def __init__(self, dataset, world, folder, *overrides):
        self._dataset, self._overrides = dataset, [*ENDLESS, *overrides]
        plan = make_plan(tiny_request(dataset, folder, *self._overrides), world.placements)
        self._replica = Replica(plan, world)
        self._names = [name for name, v in self._replica.model.variables.items() if v.trainable]
        self._weights, self._losses = [self._flat(self._replica.model.variables)], []

    @property
    def checkpoint_bytes(self):
        return sum(each.numpy().nbytes for each in self._replica.variables.values())

    def arguments(self, run, *overrides):
        return train_arguments(self._dataset, run, *self._overrides, *overrides)

    def check(self, run):
        """That its last checkpoint and its log are the unbroken run's. Returns the step."""
        step = checkpoints.last_good_state(run)[0].progress.step
        while len(self._losses) < step:
            self._losses.append(self._replica.step().metrics.loss)
            self._weights.append(self._flat(self._replica.model.variables))
        expected = self._weights[step]
        moved = np.linalg.norm(expected - self._weights[0])
        error = np.linalg.norm(self._flat(weights(run, step)) - expected) / moved
        print(f"after step {step}, the weights are off by {error:.0e} of their movement")
        assert error < 1e-3
        lines = [line for line in records(run) if line["step"] <= step]
        steps = [line["step"] for line in lines]
        assert steps == sorted(set(steps))
        losses = [self._losses[each - 1] for each in steps]
        assert [line["loss"] for line in lines] == pytest.approx(losses, rel=1e-4)
        return step

    def _flat(self, tensors):
        return np.concatenate([np.ravel(tensors[name]) for name in self._names])
