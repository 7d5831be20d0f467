"""One training step as one graph: the gradients, their all-reduce and the update.

Nothing in it waits for a GPU. `replica.py` feeds it, and reads what it returns.
"""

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
from hvd_detect.training.step.controls import StepControls, StepMetrics, Totals
from hvd_detect.training.step.direct_calls import DirectCall
from hvd_detect.training.step.gradients import Gradients
from hvd_detect.training.step.optimizer import Ema, Optimizer, only_if
from hvd_detect.training.step.stages import Staged, hold_back_products

# The packed `StepControls`, and then the fields that the batch has.
Inputs = tuple[tf.Tensor, ...]
# For each bucket, what the pass has finished by the time that bucket is full. Every group has
# "bucket", and "norms" if that is float16. The first also has "early_totals" and "image_losses",
# and the last has "totals".
_Groups = list[dict[str, tf.Tensor]]


class Clocks(NamedTuple):
    """When each part of a timed step had ended, as `time.time` gives it."""

    computed: tf.Tensor
    summed: tf.Tensor
    updated: tf.Tensor


class PendingStep(NamedTuple):
    """A step that has been launched. A GPU may still be working on it."""

    metrics: tf.Tensor  # packed
    clocks: Clocks | None
    sent_buckets: list[tf.Tensor]  # only held, as `GradientSum` asks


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
        self._model = model
        self._optimizer = optimizer
        self._ema = ema
        self._buckets = buckets
        self._world = world
        self._xla = bool(plan.config.train.xla)
        self._overlap = plan.config.train.overlap
        self._gradients = Gradients(model, optimizer, buckets, plan, world)
        self.rows = self._gradients.rows
        self._all_reduce = GradientSum(world, len(buckets.members))
        self._whole_pass = self._compute
        self._update = self._apply
        if self._xla:
            self._whole_pass = tf.function(self._compute, autograph=False, jit_compile=True)
            self._update = tf.function(self._apply, autograph=False, jit_compile=True)
        self._staged_by_shape: dict[tuple[int, ...], Staged] = {}
        self._graphs = {timed: DirectCall(partial(self._step, timed)) for timed in (False, True)}
        # The model names its loss terms when it is first traced.
        self._term_names: list[str] = []

    def must_compile(self, inputs: Inputs, timed: bool) -> bool:
        return not self._graphs[timed].is_traced(*inputs)

    def launch(self, inputs: Inputs, timed: bool) -> PendingStep:
        """Starts a step. On a GPU, a `timed` one waits for the device, and overlaps nothing."""
        return self._graphs[timed](*inputs)

    def try_pass(self, inputs: Inputs) -> None:
        """Runs the pass alone, without any other rank, and waits for it. It changes nothing."""

        def whole_pass(controls: tf.Tensor, *fields: tf.Tensor) -> _Groups:
            return self._run_pass(Batch.of_present(*fields), controls)

        groups = DirectCall(whole_pass)(*inputs)
        groups[-1]["totals"].numpy()  # waits for the device

    def unpack_metrics(self, packed: np.ndarray) -> StepMetrics:
        normalisers = len(self._model.store.normalisers)
        return StepMetrics.unpack(packed, normalisers, self._term_names, self._world.size)

    def _step(self, timed: bool, controls: tf.Tensor, *fields: tf.Tensor) -> PendingStep:
        world = self._world
        times: list[tf.Tensor] = []

        groups = self._run_pass(Batch.of_present(*fields), controls)
        buckets = [group["bucket"] for group in groups]
        totals = groups[-1]["totals"]
        if timed:
            times.append(_clock_after([*buckets, totals]))

        # In a timed step on a GPU, no bucket is sent until the first clock has been read.
        # Otherwise that clock would include the wait for an all-reduce, and so for other ranks.
        held_until = times[:1] if world.placement.gpu else []
        sums, totals = self._all_reduce(buckets, totals, held_until)
        if timed:
            times.append(_clock_after([*sums, totals]))

        with tf.control_dependencies([*times, *world.confirm([*sums, totals])]):
            metrics = self._update(sums, totals, controls, groups[0]["image_losses"])
        clocks = None
        if timed:
            computed, summed = times
            clocks = Clocks(computed, summed, updated=_clock_after([metrics]))
        return PendingStep(metrics, clocks, buckets if world.queues_sums else [])

    def _run_pass(self, batch: Batch, controls: tf.Tensor) -> _Groups:
        """Runs `_compute`. With overlap, each bucket is finished as early as it can be."""
        if not self._overlap:
            return self._whole_pass(batch, controls)
        if self._xla:
            shape = (*batch.images.shape, *batch.labels.shape)
            if shape not in self._staged_by_shape:
                self._staged_by_shape[shape] = Staged(self._compute, batch, controls)
            return self._staged_by_shape[shape](batch, controls)
        groups = self._compute(batch, controls)
        if not tf.executing_eagerly():
            hold_back_products(groups)
        return groups

    def _compute(self, batch: Batch, packed_controls: tf.Tensor) -> _Groups:
        """Runs the forward and backward pass. The last group brings the packed `Totals`."""
        controls = StepControls.unpack(packed_controls, self.rows)
        if batch.sizes.dtype == tf.int64:
            batch = with_integers(batch, tf.int32)
        local = self._gradients(batch, controls.counted)
        self._term_names = list(local.terms)

        groups = [{"bucket": bucket.values} for bucket in local.buckets]
        if self._buckets.is_float16:
            for group, bucket in zip(groups, local.buckets, strict=True):
                group["norms"] = bucket.norms
        # These come from the forward pass. Packing them in the first group frees its tensors early.
        early_totals = Totals(
            loss_terms=tf.stack(list(local.terms.values())),
            flags=controls.flags,
            rank_seconds=controls.rank_seconds,
            moving_updates=local.moving_updates,
            gradient_norms=tf.zeros(0),
        ).pack()
        groups[0] |= {"early_totals": early_totals, "image_losses": local.image_losses}
        norms = [bucket.norms for bucket in local.buckets]
        groups[-1]["totals"] = tf.concat([early_totals, *norms], 0)
        return groups

    def _apply(
        self,
        sums: list[tf.Tensor],
        packed_totals: tf.Tensor,
        packed_controls: tf.Tensor,
        image_losses: tf.Tensor,
    ) -> tf.Tensor:
        """Updates the weights, the moving variables and the EMA. Returns the packed metrics."""
        model = self._model
        optimizer = self._optimizer
        moving = model.store.moving
        controls = StepControls.unpack(packed_controls, self.rows)
        totals = Totals.unpack(
            packed_totals,
            terms=len(self._term_names),
            ranks=self._world.size,
            moving_values=sum(variable.shape.num_elements() for variable in moving.values()),
        )
        loss = tf.reduce_sum(totals.loss_terms)
        allowed = tf.math.is_finite(loss) & controls.apply_update
        # If the all-reduce breaks off halfway, no variable may have changed.
        with tf.control_dependencies([*sums, packed_totals]):
            gradients = self._buckets.unpack(sums, totals.gradient_norms)
            norm = optimizer.apply(gradients, controls.learning_rate, allowed, self._xla)

        def update_averages() -> None:
            model.apply_updates(totals.moving_updates)
            self._ema.update(optimizer.updates())

        with tf.control_dependencies([norm]):
            averages = [*model.moving_variables, *self._ema.variables.values()]
            only_if(allowed, update_averages, averages, self._xla)

        # These norms were taken before the all-reduce, and `norm` after it.
        was_finite = tf.math.is_finite(tf.reduce_sum(totals.gradient_norms))
        updates = split_updates(moving, totals.moving_updates)
        return StepMetrics.pack(
            loss=loss,
            gradient_norm=norm,
            loss_scale=optimizer.loss_scale(),
            overflowed=was_finite & self._buckets.is_float16 & ~tf.math.is_finite(norm),
            normaliser_counts=[updates[name] for name in model.store.normalisers],
            totals=totals,
            image_losses=image_losses,
        )


def with_integers(batch: Batch, dtype: tf.DType) -> Batch:
    """Casts a batch's integers. TensorFlow keeps int32 on the host, so a GPU is sent int64."""
    return batch._replace(sizes=tf.cast(batch.sizes, dtype), labels=tf.cast(batch.labels, dtype))


def _clock_after(tensors: list[tf.Tensor]) -> tf.Tensor:
    """Returns the time at which the device has finished these tensors."""
    with tf.control_dependencies(tensors):
        marker = tf.identity(tensors[-1])
    with tf.device("CPU"):
        # This needs the marker on the host, and no optimiser removes it.
        arrival = tf.raw_ops.Assert(condition=True, data=[marker])
        with tf.control_dependencies([arrival]):
            return tf.timestamp()
