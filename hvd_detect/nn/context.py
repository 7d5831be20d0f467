"""The forward context: what layers may know of the pass that they are in, and record in it."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import tensorflow as tf

from hvd_detect.geometry.sampling import random_fraction
from hvd_detect.nn.scope import Variables

# Takes a tensor and a name that is the same on every rank.
SumOverRanks = Callable[[tf.Tensor, str], tf.Tensor]
# Joins the changes from several calls of one layer, along the first axis.
Combine = Callable[[tf.Tensor, int], tf.Tensor]


def alone(tensor: tf.Tensor, _: str) -> tf.Tensor:
    """The sum over the ranks, where there is one rank."""
    return tensor


class ForwardContext:
    """One forward pass. With `seeds`, one for each image, it trains; without, it predicts.

    A `portable` pass is traced for an export, and so leaves out what suits only this machine.
    A pass that `fixes_norms` holds each frozen norm's values as they are when it is traced.
    """

    def __init__(
        self,
        seeds: tf.Tensor | None = None,
        sum_over_ranks: SumOverRanks = alone,
        portable: bool = False,
        fixes_norms: bool = False,
    ) -> None:
        self.is_training, self.portable, self.fixes_norms = seeds is not None, portable, fixes_norms
        self.images = 0 if seeds is None else seeds.shape[0]
        self._seeds, self._sum, self._serials = seeds, sum_over_ranks, itertools.count()
        self._changes: dict[int, list[tf.Tensor]] = defaultdict(list)
        self._combine: dict[int, Combine] = {}
        # Of an export without NMS: the boxes and scores from which the detections are chosen.
        self.candidates: tuple[tf.Tensor, tf.Tensor] | None = None

    @contextmanager
    def active(self) -> Iterator["ForwardContext"]:
        """Makes this the context that `current_context` gives to each layer."""
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    def uniform(self, count: int, purpose: int) -> tf.Tensor:
        """Random numbers from 0 to 1, [images, count], which follow from each image's seed.

        Draws with another `purpose` are independent. Ours are 1 to 7.
        """
        return random_fraction(self._seeds, tf.range(count)[None], purpose)

    def sum_over_ranks(self, tensor: tf.Tensor) -> tf.Tensor:
        return self._sum(tensor, f"model_sum_{next(self._serials)}")

    def record_update(
        self, variable: tf.Variable, change: tf.Tensor, combine: Combine = tf.reduce_mean
    ) -> None:
        """What each image would add to a moving variable: [images, values].

        After the step, the variable changes by the mean over the global batch.
        """
        self._changes[id(variable)].append(tf.stop_gradient(change))
        self._combine[id(variable)] = combine

    def updates(self, moving: Variables) -> tf.Tensor:
        """The changes of these variables side by side, to travel as one: [images, values]."""
        parts = [tf.zeros([self.images, 0])]
        for variable in moving.values():
            nothing = [self.images, variable.shape.num_elements()]
            changes = self._changes.get(id(variable)) or [tf.zeros(nothing)]
            if len(changes) > 1:
                changes = [self._combine[id(variable)](tf.stack(changes), 0)]
            parts += changes
        return tf.concat(parts, 1)


_PREDICTING = ForwardContext()
_current = ContextVar("forward_context", default=_PREDICTING)


def current_context() -> ForwardContext:
    return _current.get()


def split_updates(moving: Variables, updates: tf.Tensor) -> dict[str, tf.Tensor]:
    """Each variable's change by its name. updates: [values], one row of `updates` or their mean."""
    sizes = [variable.shape.num_elements() for variable in moving.values()]
    pairs = zip(moving.items(), tf.split(updates, sizes) if sizes else [], strict=True)
    return {name: tf.reshape(change, variable.shape) for (name, variable), change in pairs}


def apply_updates(moving: Variables, updates: tf.Tensor) -> None:
    for name, change in split_updates(moving, updates).items():
        moving[name].assign_add(change, read_value=False)
