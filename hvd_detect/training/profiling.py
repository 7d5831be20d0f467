"""`train --profile`: a TensorFlow profile and a Horovod timeline of a few steps."""

from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from hvd_detect.distributed.world import World
from hvd_detect.system import console, tf_internals
from hvd_detect.training.planning.plan import Plan

# In steps. The first ones compile, and are not typical.
_SKIPPED = 5
_RECORDED = 5


class Profile:
    def __init__(self, plan: Plan, world: World, wanted: bool) -> None:
        before = max(min(plan.start.step + _SKIPPED, plan.last_step - _RECORDED), plan.start.step)
        last = min(before + _RECORDED, plan.last_step)
        self._steps = range(before + 1, last + 1) if wanted else range(0)
        self._world = world
        self._timeline = plan.output / "timeline.json"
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
        with tf_internals.profiler_step("train", step):
            yield
        if step == self._steps[-1]:
            self._world.record_timeline(None)
            self._world.from_chief(self._finish, "writing the profile")

    def _finish(self) -> None:
        tf.profiler.experimental.stop()
        text = f"the profile of steps {self._steps[0]} to {self._steps[-1]} is in {self._folder}"
        if self._timeline.exists():
            text += f", and Horovod's timeline is {self._timeline}"
        console.say(text)
