"""`train --profile`: a TensorFlow profile and a Horovod timeline of a few steps."""

from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from hvd_detect.distributed.world import World
from hvd_detect.system import console
from hvd_detect.training.planning.plan import Plan

_SKIPPED, _RECORDED = 5, 5


class Profile:
    def __init__(self, plan: Plan, world: World, wanted: bool) -> None:
        first = max(min(plan.start.step + _SKIPPED, plan.last_step - _RECORDED), plan.start.step)
        self._steps = range(first + 1, min(first + _RECORDED, plan.last_step) + 1 if wanted else 0)
        self._world, self._timeline = world, plan.output / "timeline.json"
        self._folder = plan.output / "tensorboard"

    @contextmanager
    def around(self, step: int) -> Iterator[None]:
        if step not in self._steps:
            yield
            return
        if step == self._steps[0]:
            self._world.record_timeline(self._timeline)
            if self._world.is_chief:
                tf.profiler.experimental.start(str(self._folder))
        with tf.profiler.experimental.Trace("train", step_num=step, _r=1):
            yield
        if step == self._steps[-1]:
            self._world.record_timeline(None)
            self._world.from_chief(self._finish, "writing the profile")

    def _finish(self) -> None:
        tf.profiler.experimental.stop()
        timeline = (
            f", and Horovod's timeline is {self._timeline}" if self._timeline.exists() else ""
        )
        console.say(
            f"the profile of steps {self._steps[0]} to {self._steps[-1]} is in {self._folder}"
            + timeline
        )
