"""A training run, from top to bottom. Every rank runs this; `_recorder` is rank 0's alone."""

import time
from typing import NamedTuple

import numpy as np

from hvd_detect import console
from hvd_detect.config.schema import Auto
from hvd_detect.data.loading.unreadable import Unreadable
from hvd_detect.distributed.placement import describe
from hvd_detect.distributed.preemption import stop_cause, stops_held
from hvd_detect.distributed.replicas import check_replicas
from hvd_detect.distributed.stalls import name_ranks
from hvd_detect.distributed.world import World
from hvd_detect.errors import RunError
from hvd_detect.evaluation.inference import Inference
from hvd_detect.models.registry import ghost_group_size, has_norm
from hvd_detect.nn.scope import assign, values_of
from hvd_detect.stored.checkpoints import State, Tensors
from hvd_detect.stored.run_folder import save_checkpoint
from hvd_detect.training import reporting
from hvd_detect.training.local_batches import KeptBatch, StepTimes, balanced_batches, find_straggler
from hvd_detect.training.lock import RunLock
from hvd_detect.training.plan import Plan
from hvd_detect.training.preflight import check_shared_folder
from hvd_detect.training.profiling import Profile
from hvd_detect.training.recorder import Recorder
from hvd_detect.training.request import Request
from hvd_detect.training.step import Replica, Step

# Storage that goes away must stop a large run within minutes, not within an epoch.
_UNREADABLE_WINDOW = 2000


class Snapshot(NamedTuple):
    """What a rank knows of a run that broke off."""

    state: State
    weights: Tensors
    optimizer: Tensors
    batch: KeptBatch

    @property
    def step(self) -> int:
        return self.state.progress.step


class Run:
    def __init__(self, plan: Plan, world: World, lock: RunLock, request: Request) -> None:
        self._plan, self._world, self._lock, self._request = plan, world, lock, request
        self._config, self._hosts = plan.config.train, world.hosts
        self._replica = Replica(plan, world)
        self._inference = None
        if plan.dataset.val and self._config.eval_every:
            self._inference = Inference(
                self._replica.ema.model, plan.dataset.val, plan.config, world
            )
        self._recorder: Recorder | None = None
        self._has_weights = False
        self._interval, self._times = reporting.Interval(), StepTimes()
        self._stragglers: set[int] = set()
        window = min(len(plan.dataset.train.examples), _UNREADABLE_WINDOW)
        self._unreadable = Unreadable(window, plan.config.data.max_unreadable)

    def train(self) -> bool:
        """Returns whether the run is finished. If not, an elastic job's hosts have changed."""
        finished = False
        try:
            self._start()
            finished = self._stops_early() or self._take_steps()
        finally:
            if self._recorder:
                with self._world.doing("closing the loggers"):
                    self._recorder.end(finished)
        if finished:
            self._world.from_chief(self._summarise)
        return finished

    def _take_steps(self) -> bool:
        world, replica, config = self._world, self._replica, self._config
        saved_at, profile = time.monotonic(), Profile(self._plan, world, self._request.profile)
        with stops_held():
            while replica.done.step < self._plan.last_step:
                overdue = 0 < config.checkpoint_seconds < time.monotonic() - saved_at
                with profile.around(replica.done.step + 1):
                    step = replica.step(wants_save=overdue and world.is_chief)
                self._interval.add(step)

                flags, first = step.outcome.flags, replica.done.step == self._plan.start.step + 1
                evaluating = self._inference is not None and self._due(config.eval_every)
                saving = evaluating or self._due(config.checkpoint_every)
                saving |= flags.save or flags.stop or flags.regroup
                if flags.report_unreadable:
                    self._count_unreadable(step.unread)
                if first or self._due(config.log_every):
                    self._log(step)
                if first or saving or self._due(config.check_every):
                    check_replicas(world, replica.variables, replica.done.step)
                if saving:
                    world.from_chief(self._save, f"saving step {replica.done.step}")
                    saved_at = time.monotonic()
                unfinished = replica.done.step < self._plan.last_step
                if flags.stop and (unfinished or evaluating):
                    raise self._stopped()
                if evaluating:
                    self._evaluate()
                if saving and self._recorder:
                    with world.doing("removing old checkpoints"):
                        self._recorder.folder.prune()
                if evaluating and self._stops_early():
                    return True
                if flags.regroup and unfinished:
                    self._say("saved, since the list of hosts has changed")
                    return False
                # Under a sync norm, each rank's time holds its waiting for the others.
                timed = not has_norm(self._plan.config.model, "sync")
                if timed and (seconds := self._times.add(step.outcome.rank_seconds)) is not None:
                    self._review_speeds(seconds)
        return True

    def _stops_early(self) -> bool:
        done, recorder = self._replica.done, self._recorder
        if not self._config.patience or done.step >= self._plan.last_step:
            return False
        return self._world.from_chief(lambda: bool(recorder and recorder.stops_early(done)))

    def _summarise(self) -> None:
        assert self._recorder
        self._recorder.summarise(self._replica.done)

    def snapshot(self) -> Snapshot | None:
        if not self._has_weights:
            return None
        plan, replica = self._plan, self._replica
        tensors = values_of(replica.weights), values_of(replica.optimizer.variables)
        batch = KeptBatch(plan.global_batch, plan.largest_pass)
        return Snapshot(plan.state_at(replica.done), *tensors, batch)

    def _due(self, every: int | Auto) -> bool:
        assert every != "auto", "the plan settles it"
        step = self._replica.done.step
        return step >= self._plan.last_step or (every > 0 and step % every == 0)

    def _start(self) -> None:
        plan, world, replica = self._plan, self._world, self._replica
        owes_scores = world.from_chief(self._open, "loading the weights")
        if world.elastic_job:
            check_shared_folder(plan.output, world)
        if world.size > 1:
            # A new run's optimizer is alike on every rank.
            sent = replica.variables if plan.start.step else replica.weights
            assign(sent, world.from_chief(lambda: values_of(sent)))
        self._has_weights = True
        if owes_scores and self._inference and self._due(self._config.eval_every):
            self._evaluate()

    def _open(self) -> bool:
        """Loads the weights and opens the folder. Returns whether the checkpoint lacks scores."""
        plan, world = self._plan, self._world
        console.say(reporting.opening_summary(plan, describe(world.placements, world.backend)))
        self._replica.load_weights()
        self._lock.take()
        self._recorder = Recorder(
            plan, world.size, self._replica.model.variables, self._request.loggers
        )
        scored = [record["step"] for record in self._recorder.folder.evaluations]
        return plan.start.step > 0 and plan.start.step not in scored

    def _log(self, step: Step) -> None:
        interval, self._interval = self._interval, reporting.Interval()
        data_wait = max(self._world.gather(interval.data_wait))
        if self._recorder:
            with self._world.doing("writing the log", "quick"):
                self._recorder.log_step(self._replica.done, step, interval, data_wait)

    def _count_unreadable(self, local: list[str]) -> None:
        faults, done = [x for part in self._world.gather(local) for x in part], self._replica.done
        for fault in self._unreadable.add(faults, done.position):
            if self._world.is_chief:
                console.warn(f"step {done.step}: {fault} It counts for nothing.")
        self._unreadable.stop_if_too_many()

    def _save(self) -> None:
        snapshot = self.snapshot()
        assert snapshot
        save_checkpoint(self._plan.output, snapshot.state, snapshot.weights, snapshot.optimizer)

    def _evaluate(self) -> None:
        assert self._inference
        # A checkpoint comes before each evaluation, so a stop need not wait for its end.
        with stops_held(False), self._world.doing("scoring"):
            split, predictions = self._inference.predict()
            if self._recorder:
                self._recorder.log_scores(self._replica.done, split, predictions)

    def _stopped(self) -> RunError:
        causes = self._world.gather(stop_cause())
        ranks = [rank for rank, cause in enumerate(causes) if cause]
        where = f" at {name_ranks(ranks, self._hosts)}" if len(ranks) < len(causes) else ""
        return RunError(
            f"stopped by {causes[ranks[0]]}{where}. Step {self._replica.done.step} is saved; "
            "run the same command to resume."
        )

    def _review_speeds(self, seconds: np.ndarray) -> None:
        largest_pass, group = self._plan.largest_pass, ghost_group_size(self._plan.config.model)
        batches = self._replica.plan.local_batches
        better = balanced_batches(batches, seconds.tolist(), largest_pass, group)
        straggler = find_straggler(seconds)
        if straggler and straggler[0] not in self._stragglers:
            self._stragglers.add(straggler[0])
            advise = better is not None and not self._config.balance
            advice = " train.balance=true would make it smaller." if advise else ""
            self._say(
                f"{name_ranks(straggler[:1], self._hosts)} is a straggler: its local batch takes "
                f"{straggler[1]:.1f} times as long as the others'.{advice}"
            )
        if better and self._config.balance:
            self._replica.divide(better, largest_pass)
            self._say(f"balanced by speed: {reporting.batch_sum(self._replica.plan)}")

    def _say(self, text: str) -> None:
        if self._world.is_chief:
            console.say(f"step {self._replica.done.step}: {text}")
