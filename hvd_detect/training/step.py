"""One training step, from top to bottom.

`Replica.step` reads this rank's local batch, has `Gradients` run the forward and backward pass, and
has `Update` sum the result over the ranks and apply it. Each of those two is one graph.
"""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hvd_detect.data.batch import Batch
from hvd_detect.distributed.optimizer import GradientSum
from hvd_detect.distributed.preemption import stop_cause, stops_held
from hvd_detect.distributed.stalls import Kind
from hvd_detect.distributed.world import World
from hvd_detect.errors import InputError, RankError, RunError
from hvd_detect.models.model import Model, build_model, require_layers
from hvd_detect.models.registry import ghost_group_size, has_norm
from hvd_detect.nn.context import split_updates
from hvd_detect.stored import checkpoints
from hvd_detect.stored.checkpoints import Progress
from hvd_detect.stored.weights import restore, split_weights
from hvd_detect.training.feed import Feed
from hvd_detect.training.optimizer import Ema, Optimizer
from hvd_detect.training.plan import Plan
from hvd_detect.training.schedule import learning_rate
from hvd_detect.weights.loading import load_first_weights

_MOST_IMAGES_NAMED = 64


class ControlFlags(NamedTuple):
    """Requests that travel with the gradients, so that all ranks act after the same step."""

    stop: bool = False
    save: bool = False
    regroup: bool = False
    report_unreadable: bool = False


class LocalGradients(NamedTuple):
    """One rank's gradients, divided by the global batch so that their sum is a mean."""

    gradients: list[tf.Tensor]
    terms: dict[str, tf.Tensor]  # of the loss; scalars
    updates: tf.Tensor  # of the model's moving variables
    image_losses: tf.Tensor  # [local batch], undivided


class Outcome(NamedTuple):
    """What the all-reduce gives. It is the same on every rank, but for `all_reduce_seconds`."""

    loss: float  # the mean over the global batch, like each of its terms
    terms: dict[str, float]
    gradient_norm: float
    flags: ControlFlags
    rank_seconds: np.ndarray  # [ranks]; zero for one that compiled
    all_reduce_seconds: tf.Tensor  # with the wait for slower ranks


class Step(NamedTuple):
    outcome: Outcome
    rate: float
    seconds: float
    data_seconds: float
    unread: list[str]  # the faults of this rank's images that counted for nothing


class Replica:
    """One rank's copy of the model and the optimizer, which takes the steps of a plan."""

    def __init__(self, plan: Plan, world: World) -> None:
        self._world, self.plan, self.done = world, plan, plan.start
        config, classes = plan.config, len(plan.dataset.train.classes)
        # A recent GPU would otherwise multiply float32 with ten bits of mantissa.
        tf.config.experimental.enable_tensor_float_32_execution(config.train.precision != "float32")
        self.model = build_model(config.model, classes, config.train.precision, config.train.seed)
        require_layers(
            "optimizer.rate_factors", config.optimizer.rate_factors, self.model.variables
        )
        require_layers(
            "optimizer.weight_decays", config.optimizer.weight_decays, self.model.variables
        )
        scale_loss = self.model.precision == "float16"
        self.optimizer = Optimizer(config.optimizer, self.model.store, scale_loss)
        self.ema = Ema(self.model, config.optimizer.ema_decay)
        self.weights = self.model.variables | self.ema.variables
        self.variables = self.weights | self.optimizer.variables
        self._update = Update(self.model, self.optimizer, self.ema, world, config.train.xla)
        self._unprimed = list(self.model.store.normalisers)
        self.divide(plan.local_batches, plan.micro_batch)

    def load_weights(self) -> None:
        """Loads the checkpoint that the plan resumes from, or else a new run's first weights."""
        plan = self.plan
        if not plan.start.step:
            state = plan.state_at(plan.start)
            load_first_weights(self.model, state.classes, state.class_ids, plan.published)
            self.ema.restart()
            return
        checkpoint = checkpoints.checkpoint_path(plan.output, plan.start.step)
        trained, averages = split_weights(checkpoints.read_tensors(checkpoint, "weights"))
        restore(self.model.variables, trained, checkpoint)
        slots = checkpoints.read_tensors(checkpoint, "optimizer")
        restore(self.optimizer.variables, slots, checkpoint)
        # A resumed run may turn its EMA on or off.
        if averages and self.ema.variables:
            restore(self.ema.variables, averages, checkpoint)
        else:
            self.ema.restart()

    def divide(self, local_batches: tuple[int, ...], micro_batch: int | None) -> None:
        """From the next step on, slices the same stream this way."""
        self.plan = replace(self.plan, local_batches=local_batches, micro_batch=micro_batch)
        self._gradients = Gradients(self.model, self.optimizer, self.plan, self._world)
        self._feed = Feed(replace(self.plan, start=self.done), self._world.rank)
        self.batches = self._feed.batches(self._gradients.rows, self._world.placement.threads)
        self._warm = False

    def step(self, wants_save: bool = False) -> Step:
        plan, world, number = self.plan, self._world, self.done.step + 1
        started = time.perf_counter()
        # Before the first update there is nothing to save, and compiling can take minutes.
        with stops_held(self.done != plan.start):
            reading: Kind = "quick" if self._warm else "slow"
            with world.doing(f"reading images for step {number}", reading):
                batch, faults = next(self.batches)
            loaded, compiling = time.perf_counter(), self._gradients.must_compile(batch)
            local = self._compute(batch, faults, compiling)
            if self._prime_normalisers(local):
                local = self._compute(batch, faults, compiling)
        busy, self._warm = 0.0 if compiling else time.perf_counter() - started, True

        rate = learning_rate(plan.config.optimizer, plan.global_batch, self.done, plan.last_step)
        unread = [fault for row, fault in faults.items() if row < plan.local_batches[world.rank]]
        flags = ControlFlags(
            stop_cause() is not None, wants_save, world.hosts_changed, bool(unread)
        )
        outcome = self._update(local, rate, flags, busy)
        self._stop_unless_finite(outcome, local)
        self.done = Progress(number, self.done.position + plan.global_batch)
        return Step(outcome, rate, time.perf_counter() - started, loaded - started, unread)

    def _compute(self, batch: Batch, unread: Collection[int], compiling: bool) -> LocalGradients:
        config, number = self.plan.config.model, self.done.step + 1
        is_sync = has_norm(config, "sync")
        # Under a sync norm, computing is also waiting for the other ranks.
        kind: Kind = "slow" if compiling else "waiting" if is_sync else "quick"
        with self._world.doing(f"{'compiling' if compiling else 'computing'} step {number}", kind):
            try:
                return self._gradients(batch, unread)
            except tf.errors.ResourceExhaustedError as error:
                fix = (
                    "Start more ranks at the same train.global_batch"
                    if is_sync
                    else f"Set train.micro_batch={ghost_group_size(config)}, which leaves the "
                    "result as it is"
                )
                raise RankError(
                    f"step {number}: out of memory. {fix}, or lower data.size."
                ) from error

    def _prime_normalisers(self, local: LocalGradients) -> bool:
        """Starts each moving normaliser that has no value yet at this step's own mean count.

        Returns whether that changed one, so that the step must be computed again.
        """
        moving = self.model.store.moving
        self._unprimed = [name for name in self._unprimed if not moving[name].numpy() > 0]
        if not self._unprimed:
            return False
        updates = split_updates(moving, local.updates)
        counts = np.sum(self._world.gather([updates[x].numpy() for x in self._unprimed]), axis=0)
        is_counted = np.isfinite(counts) & (counts > 0)
        for name, count in zip(self._unprimed, np.where(is_counted, counts, 0), strict=True):
            moving[name].assign(count)
        return bool(is_counted.any())

    def _stop_unless_finite(self, outcome: Outcome, local: LocalGradients) -> None:
        if math.isfinite(outcome.loss):
            if math.isfinite(outcome.gradient_norm):
                return
            # In float16, an overflow only means that the loss scale was too high.
            if self.model.precision == "float16" and self.optimizer.loss_scale() >= 1:
                return
        losses = np.concatenate(self._world.gather(local.image_losses.numpy()))
        examples = self._feed.step_examples(self.done.position)
        worst_first = np.argsort(-np.nan_to_num(losses, nan=np.inf), kind="stable")
        lines = [f"  {examples[i].name}: {losses[i]:.4g}" for i in worst_first[:_MOST_IMAGES_NAMED]]
        culprit = "gradient" if math.isfinite(outcome.loss) else "loss"
        raise RunError(
            f"step {self.done.step + 1}: the {culprit} is not finite. "
            "The step's images, with their losses:\n" + "\n".join(lines) + "\n"
            "If one stands out, check its boxes. Otherwise lower optimizer.learning_rate, raise "
            "optimizer.warmup_steps or set optimizer.clip_norm."
        )


class _PassSums(NamedTuple):
    sums: list[tf.Tensor]  # the moving variables' updates, then the gradients
    terms: dict[str, tf.Tensor]  # each [images]


class Gradients:
    """The forward and backward pass over a local batch, in one pass or several.

    It takes batches of `rows` images. Those beyond the local batch fill the last pass, and weigh
    nothing.
    """

    def __init__(self, model: Model, optimizer: Optimizer, plan: Plan, world: World) -> None:
        self._model, self._optimizer, self._world = model, optimizer, world
        self._local_batch, self._global_batch = plan.local_batches[world.rank], plan.global_batch
        self._passes, self._pass_size = plan.passes(self._local_batch)
        self.rows = self._passes * self._pass_size
        self._compiled = tf.function(self._local_gradients, autograph=False)
        self._shapes_seen: set[tuple[int, ...]] = set()
        self._pass, xla = self._one_pass, plan.config.train.xla
        if xla or self._passes > 1:
            self._pass = tf.function(self._one_pass, autograph=False, jit_compile=xla)

    def __call__(self, batch: Batch, unread: Collection[int]) -> LocalGradients:
        """The local gradients. It waits for the device, so that the call can be timed."""
        counted = [row < self._local_batch and row not in unread for row in range(self.rows)]
        local = self._compiled(batch, tf.constant(counted))
        local.image_losses.numpy()
        self._shapes_seen.add(_shapes(batch))
        return local

    def must_compile(self, batch: Batch) -> bool:
        return _shapes(batch) not in self._shapes_seen

    def _local_gradients(self, batch: Batch, counted: tf.Tensor) -> LocalGradients:
        weights = tf.cast(counted, tf.float32) / self._global_batch
        (updates, *gradients), terms = self._all_passes(batch, weights)
        sums = {name: tf.reduce_sum(each * weights) for name, each in terms.items()}
        with tf.control_dependencies(gradients):
            image_losses = tf.add_n(list(terms.values()))[: self._local_batch]
        return LocalGradients(gradients, sums, updates, image_losses)

    def _one_pass(self, batch: Batch, weights: tf.Tensor) -> _PassSums:
        with tf.GradientTape() as tape:
            terms, updates = self._model.training_pass(batch, self._sum_over_ranks)
            objective = tf.reduce_sum(tf.add_n(list(terms.values())) * weights)
            objective *= self._optimizer.loss_scale()
        if stray := self._model.find_stray(tape):
            raise InputError(f"{self._model.spec.title}: {stray}")
        gradients = tape.gradient(objective, self._optimizer.weights, unconnected_gradients="zero")
        updates = tf.reduce_sum(updates * weights[:, None], 0)
        return _PassSums([updates, *map(tf.convert_to_tensor, gradients)], terms)

    def _all_passes(self, batch: Batch, weights: tf.Tensor) -> _PassSums:
        if self._passes == 1:
            return self._pass(batch, weights)

        def inputs(number: tf.Tensor | int) -> tuple[Batch, tf.Tensor]:
            rows = number * self._pass_size + tf.range(self._pass_size)
            return batch.take(rows), tf.gather(weights, rows)

        def add_pass(number: tf.Tensor, total: _PassSums) -> tuple[tf.Tensor, _PassSums]:
            sums, terms = self._pass(*inputs(number))
            row = tf.one_hot(number, self._passes, True, False)[:, None]
            return number + 1, _PassSums(
                tf.nest.map_structure(tf.add, total.sums, sums),
                tf.nest.map_structure(lambda a, b: tf.where(row, a, b), terms, total.terms),
            )

        shape = [self._passes, self._pass_size]
        layout = self._pass.get_concrete_function(*inputs(0)).structured_outputs  # type: ignore[attr-defined]
        nothing = _PassSums(
            [tf.zeros(each.shape) for each in (layout.sums[0], *self._optimizer.weights)],
            tf.nest.map_structure(lambda _: tf.zeros(shape), layout.terms),
        )
        # One pass at a time: the point is to hold only one pass's activations.
        _, total = tf.while_loop(
            lambda number, _: number < self._passes, add_pass, (0, nothing), parallel_iterations=1
        )
        flat = tf.nest.map_structure(lambda x: tf.reshape(x, [-1]), total.terms)
        return _PassSums(total.sums, flat)

    def _sum_over_ranks(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        # An idle rank has only a filler.
        return differentiable_sum(self._world, tensor * min(self._local_batch, 1), name)


class Update:
    """The all-reduce, and then the update of the weights, the moving variables and the EMA."""

    def __init__(
        self, model: Model, optimizer: Optimizer, ema: Ema, world: World, xla: object
    ) -> None:
        self._model, self._optimizer, self._ema, self._world = model, optimizer, ema, world
        self._sum = GradientSum(world, optimizer.weights)
        self._compiled = tf.function(self._sum_and_apply, autograph=False)
        self._applied = self._apply
        if xla:
            # A few fused kernels, in place of several for each variable.
            self._applied = tf.function(self._apply, autograph=False, jit_compile=True)
        self._connected = False

    def __call__(
        self, local: LocalGradients, rate: float, flags: ControlFlags, seconds: float
    ) -> Outcome:
        world, control = self._world, np.zeros(len(flags) + self._world.size, np.float32)
        control[: len(flags)], control[len(flags) + world.rank] = flags, seconds
        inputs = *local[:3], tf.constant(control), tf.constant(rate, tf.float32)
        # The first one also builds its graph, and NCCL's connections.
        label = "the all-reduce" if self._connected else "the first all-reduce"
        with world.doing(label, "waiting" if self._connected else "connecting"):
            results, summing = self._compiled(*inputs)
            ends = np.cumsum([2, len(local.terms), len(flags)])
            (loss, norm), means, raised, times = np.split(results.numpy(), ends)
        self._connected = True
        terms = tf.nest.pack_sequence_as(local.terms, means.tolist())
        flags = ControlFlags(*map(bool, raised))
        return Outcome(float(loss), terms, float(norm), flags, times, summing)

    def _sum_and_apply(
        self,
        gradients: list[tf.Tensor],
        terms: dict[str, tf.Tensor],
        updates: tf.Tensor,
        control: tf.Tensor,
        rate: tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        parts, started = [tf.stack(tf.nest.flatten(terms)), updates, control], tf.timestamp()
        with tf.control_dependencies([started]):
            gradients, totals = self._sum(gradients, tf.concat(parts, 0))
        means, updates, control = tf.split(totals, [part.shape[0] for part in parts])
        with tf.control_dependencies([control]):
            summing = tf.timestamp() - started
        with tf.control_dependencies([summing]):
            loss = tf.reduce_sum(means)
            norm = self._applied(gradients, loss, updates, rate)
        return tf.concat([[loss, norm], means, control], 0), summing

    def _apply(
        self, gradients: list[tf.Tensor], loss: tf.Tensor, updates: tf.Tensor, rate: tf.Tensor
    ) -> tf.Tensor:
        """Applies the summed gradients and updates, and returns the gradients' norm."""
        is_finite = tf.math.is_finite(loss)
        norm = self._optimizer.apply(gradients, rate, is_finite)
        # If the all-reduce breaks off halfway, no variable may have changed.
        with tf.control_dependencies([norm]):
            self._model.apply_updates(tf.where(is_finite, updates, 0.0))
            self._ema.update(self._optimizer.updates())
        return norm


def differentiable_sum(world: World, tensor: tf.Tensor, name: str) -> tf.Tensor:
    """A sum over the ranks. Every rank's loss depends on it, so its gradient is summed too."""

    @tf.custom_gradient
    def total(local: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        return world.sum(local, name), lambda gradient: world.sum(gradient, f"{name}_gradient")

    return total(tensor)


def _shapes(batch: Batch) -> tuple[int, ...]:
    return (*batch.images.shape, *batch.labels.shape)
