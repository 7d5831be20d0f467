"""One training step as one graph: the gradients, their all-reduce and the update.

Nothing in it waits for a GPU. `replica.py` feeds it, and reads what it returns.
"""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hvd_detect.data.batch import Batch
from hvd_detect.distributed.optimizer import GradientSum
from hvd_detect.distributed.world import World
from hvd_detect.models.model import Model
from hvd_detect.nn.context import split_updates
from hvd_detect.training.planning.plan import Plan
from hvd_detect.training.step.buckets import Buckets
from hvd_detect.training.step.direct_calls import DirectCall
from hvd_detect.training.step.gradients import Gradients
from hvd_detect.training.step.optimizer import Ema, Optimizer, only_if
from hvd_detect.training.step.stages import Staged, hold_back_products


class ControlFlags(NamedTuple):
    """Requests that travel with the gradients, so that all ranks act after the same step."""

    stop: bool = False
    save: bool = False
    regroup: bool = False
    report_unreadable: bool = False


NO_FLAGS = ControlFlags()
# The encoded `StepControls`, and then the fields that the batch has.
Inputs = tuple[tf.Tensor, ...]


class StepControls(NamedTuple):
    """What a step takes from the host, besides its batch."""

    rate: float
    flags: ControlFlags
    seconds: float  # that this rank last took to compute, or zero
    unread: Collection[int]  # the rows whose images count for nothing
    applies: bool = True  # if not, the step only measures, and changes nothing


class StepMetrics(NamedTuple):
    """What a step gives. It is the same on every rank, but for `image_losses`."""

    loss: float  # the mean over the global batch, like each of its terms
    terms: dict[str, float]
    gradient_norm: float
    loss_scale: float
    overflowed: bool  # in a float16 all-reduce, though each rank's gradients were finite
    counts: list[float]  # the update of each moving normaliser
    flags: ControlFlags
    rank_seconds: np.ndarray  # [ranks], from their `StepControls`
    image_losses: np.ndarray  # [local batch]


class PendingStep(NamedTuple):
    results: tf.Tensor  # for `StepGraph.outcome`; a GPU may not have them yet
    clocks: list[tf.Tensor]  # of a timed step: when the gradients, sums and update were ready
    sent: list[tf.Tensor]  # only held, as `GradientSum` asks


class StepGraph:
    def __init__(
        self,
        model: Model,
        optimizer: Optimizer,
        ema: Ema,
        buckets: Buckets,
        plan: Plan,
        world: World,
    ) -> None:
        self._model, self._optimizer, self._ema, self._buckets = model, optimizer, ema, buckets
        self._world, self._xla = world, bool(plan.config.train.xla)
        self._gradients = Gradients(model, optimizer, buckets, plan, world)
        self.rows, self._local_batch = self._gradients.rows, plan.local_batches[world.rank]
        self._overlap = plan.config.train.overlap
        self._sum = GradientSum(world, len(buckets.members))
        self._whole_pass = self._compute
        self._update = self._apply
        if self._xla:
            self._whole_pass = tf.function(self._compute, autograph=False, jit_compile=True)
            self._update = tf.function(self._apply, autograph=False, jit_compile=True)
        self._staged: dict[tuple[int, ...], Staged] = {}
        self._graphs = {timed: DirectCall(partial(self._step, timed)) for timed in (False, True)}
        self._terms: list[str] = []

    def encode(self, orders: StepControls) -> np.ndarray:
        """As one array, since each copy to a GPU has a cost of its own."""
        counted = [row < self._local_batch and row not in orders.unread for row in range(self.rows)]
        seconds = np.zeros(self._world.size)
        seconds[self._world.rank] = orders.seconds
        parts = [orders.rate, orders.applies], counted, orders.flags, seconds
        return np.concatenate(parts, dtype=np.float32)

    def must_compile(self, inputs: Inputs, timed: bool) -> bool:
        return not self._graphs[timed].is_traced(*inputs)

    def launch(self, inputs: Inputs, timed: bool) -> PendingStep:
        """Starts a step. On a GPU, a `timed` one waits for the device, and overlaps nothing."""
        return self._graphs[timed](*inputs)

    def try_pass(self, inputs: Inputs) -> None:
        """Runs the pass alone, without any other rank, and waits for it. It changes nothing."""

        def whole_pass(orders: tf.Tensor, *fields: tf.Tensor) -> list[dict[str, tf.Tensor]]:
            return self._run_pass(Batch.of_present(*fields), orders)

        DirectCall(whole_pass)(*inputs)[-1]["totals"].numpy()

    def outcome(self, results: np.ndarray) -> StepMetrics:
        sizes = len(self._model.store.normalisers), len(self._terms), len(ControlFlags._fields)
        parts = np.split(results, np.cumsum([4, *sizes, self._world.size]))
        (loss, norm, scale, overflowed), counts, means, raised = (x.tolist() for x in parts[:4])
        terms, flags = dict(zip(self._terms, means, strict=True)), ControlFlags(*map(bool, raised))
        return StepMetrics(loss, terms, norm, scale, bool(overflowed), counts, flags, *parts[4:])

    def _step(self, timed: bool, orders: tf.Tensor, *fields: tf.Tensor) -> PendingStep:
        groups = self._run_pass(Batch.of_present(*fields), orders)
        buckets, totals = [group["bucket"] for group in groups], groups[-1]["totals"]
        clocks = [_clock_after([*buckets, totals])] if timed else []
        # A GPU's clock would include any wait for an earlier bucket, and so for other ranks.
        sums, totals = self._sum(buckets, totals, clocks if self._world.placement.gpu else [])
        clocks += [_clock_after([*sums, totals])] if timed else []
        with tf.control_dependencies([*clocks, *self._world.confirm([*sums, totals])]):
            results = self._update(sums, totals, orders, groups[0]["image_losses"])
        clocks += [_clock_after([results])] if timed else []
        return PendingStep(results, clocks, buckets if self._world.queues_sums else [])

    def _run_pass(self, batch: Batch, orders: tf.Tensor) -> list[dict[str, tf.Tensor]]:
        """Runs `_compute`. With overlap, each bucket is finished as early as it can be."""
        if not self._overlap:
            return self._whole_pass(batch, orders)
        if self._xla:
            if _shapes(batch) not in self._staged:
                self._staged[_shapes(batch)] = Staged(self._compute, batch, orders)
            return self._staged[_shapes(batch)](batch, orders)
        groups = self._compute(batch, orders)
        if not tf.executing_eagerly():
            hold_back_products(groups)
        return groups

    def _compute(self, batch: Batch, orders: tf.Tensor) -> list[dict[str, tf.Tensor]]:
        """Each bucket with whatever else is ready by then. The last brings the totals to sum."""
        if batch.sizes.dtype == tf.int64:
            batch = with_integers(batch, tf.int32)
        sums = self._gradients(batch, orders[2 : 2 + self.rows])
        self._terms = list(sums.terms)
        groups = [{"bucket": each.values} for each in sums.buckets]
        for group, bucket in zip(groups, sums.buckets, strict=True):
            group |= {"norms": bucket.norms} if self._buckets.is_float16 else {}
        known = [tf.stack(list(sums.terms.values())), orders[2 + self.rows :], sums.updates]
        groups[0] |= {"known": tf.concat(known, 0), "image_losses": sums.image_losses}
        groups[-1]["totals"] = tf.concat([groups[0]["known"], *(x.norms for x in sums.buckets)], 0)
        return groups

    def _apply(
        self, sums: list[tf.Tensor], totals: tf.Tensor, orders: tf.Tensor, image_losses: tf.Tensor
    ) -> tf.Tensor:
        """Updates the weights, the moving variables and the EMA. Returns the step's results."""
        model, optimizer, moving = self._model, self._optimizer, self._model.store.moving
        sizes = [len(self._terms), len(ControlFlags._fields) + self._world.size]
        sizes += [sum(each.shape.num_elements() for each in moving.values()), -1]
        means, control, updates, norms = tf.split(totals, sizes)
        loss = tf.reduce_sum(means)
        allowed = tf.math.is_finite(loss) & (orders[1] > 0)
        # If the all-reduce breaks off halfway, no variable may have changed.
        with tf.control_dependencies([*sums, totals]):
            gradients = self._buckets.unpack(sums, norms)
            norm = optimizer.apply(gradients, orders[0], allowed, self._xla)

        def follow() -> None:
            model.apply_updates(updates)
            self._ema.update(optimizer.updates())

        with tf.control_dependencies([norm]):
            only_if(
                allowed, follow, [*model.moving_variables, *self._ema.variables.values()], self._xla
            )
        was_finite = tf.math.is_finite(tf.reduce_sum(norms)) & self._buckets.is_float16
        overflowed = tf.cast(was_finite & ~tf.math.is_finite(norm), tf.float32)
        changes = split_updates(moving, updates)
        counts = [changes[name] for name in model.store.normalisers]
        scalars = [loss, norm, optimizer.loss_scale(), overflowed, *counts]
        return tf.concat([tf.stack(scalars), means, control, image_losses], 0)


def with_integers(batch: Batch, dtype: tf.DType) -> Batch:
    """TensorFlow keeps int32 on the host, so a batch goes to a GPU with int64."""
    return batch._replace(sizes=tf.cast(batch.sizes, dtype), labels=tf.cast(batch.labels, dtype))


def _clock_after(tensors: list[tf.Tensor]) -> tf.Tensor:
    """The time at which the device has finished these, as `time.time` gives it."""
    with tf.control_dependencies(tensors):
        marker = tf.identity(tensors[-1])
    with tf.device("CPU"):
        # This needs the marker on the host, and no optimiser removes it.
        arrival = tf.raw_ops.Assert(condition=True, data=[marker])
        with tf.control_dependencies([arrival]):
            return tf.timestamp()


def _shapes(batch: Batch) -> tuple[int, ...]:
    return (*batch.images.shape, *batch.labels.shape)
