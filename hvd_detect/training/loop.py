"""A training run, from top to bottom. Every rank runs this; `_folder` exists on rank 0 alone."""

import math

import numpy as np
import tensorflow as tf

from hvd_detect import console
from hvd_detect.data.layouts import SHAPES
from hvd_detect.distributed.placement import describe
from hvd_detect.distributed.replicas import check_replicas
from hvd_detect.distributed.world import World
from hvd_detect.errors import RunError
from hvd_detect.evaluation.coco_scores import score
from hvd_detect.evaluation.inference import Inference
from hvd_detect.evaluation.tables import headline, limit_warning, score_table
from hvd_detect.models.building import build_model
from hvd_detect.models.parameters import assign, values_of
from hvd_detect.serving.drawing import sample_pictures
from hvd_detect.training import checkpoints, reporting
from hvd_detect.training.feed import Feed
from hvd_detect.training.initial_weights import load_initial_weights
from hvd_detect.training.plan import Plan, make_plan
from hvd_detect.training.request import Request
from hvd_detect.training.run_folder import RunFolder
from hvd_detect.training.schedule import Progress, learning_rate
from hvd_detect.training.step import Outcome, TrainStep

_MOST_IMAGES_NAMED = 64


def train(request: Request, world: World) -> None:
    world.check_devices()
    placements = world.placements
    plan = world.from_chief(lambda: make_plan(request, placements))
    _Run(plan, world).run()


class _Run:
    def __init__(self, plan: Plan, world: World) -> None:
        self._plan, self._world, self._config = plan, world, plan.config
        config, classes, val = plan.config, len(plan.dataset.train.classes), plan.dataset.val
        self._model = build_model(config.model, classes, config.train.precision, config.train.seed)
        self._step = TrainStep(self._model, config, plan.shares[world.rank], world)
        self._replicated = self._model.variables | self._step.optimizer.variables
        self._feed = Feed(plan, world.rank)
        self._inference = None
        if val and config.train.eval_every:
            self._inference = Inference(self._model, val, config, world)
        self._folder: RunFolder | None = None

    def run(self) -> None:
        plan, world, every = self._plan, self._world, self._config.train
        world.from_chief(self._open)
        assign(self._replicated, world.from_chief(lambda: values_of(self._replicated)))

        done, pace = plan.start, reporting.Pace()
        if world.from_chief(self._owes_evaluation):
            self._evaluate(done)
        batches = self._feed.batches(self._step.places, world.placement.threads)
        while done.step < plan.last_step:
            rate = learning_rate(self._config.optimizer, plan.global_batch, done, plan.last_step)
            with pace.step():
                with pace.waiting_for_data():
                    batch = next(batches)
                try:
                    outcome = self._step(batch, rate)
                except tf.errors.ResourceExhaustedError as error:
                    raise RunError(
                        f"step {done.step + 1}: out of memory. Set train.micro_batch=1, which "
                        "leaves the result as it is, or lower data.size."
                    ) from error
                self._stop_unless_finite(outcome, done)
            done = Progress(done.step + 1, done.position + plan.global_batch)

            first = done.step == plan.start.step + 1
            evaluating = self._inference is not None and self._due(done, every.eval_every)
            saving = evaluating or self._due(done, every.checkpoint_every)
            if first or self._due(done, every.log_every):
                self._log(done, outcome, rate, pace)
            if first or saving or self._due(done, every.check_every):
                check_replicas(world, self._replicated, done.step)
            if saving and self._folder:
                weights, optimizer = self._model.variables, self._step.optimizer.variables
                self._folder.save(plan.state_at(done), values_of(weights), values_of(optimizer))
            if evaluating:
                self._evaluate(done)
            if saving and self._folder:
                self._folder.prune()
        world.from_chief(lambda: self._close(done))

    def _due(self, done: Progress, every: int) -> bool:
        return done.step >= self._plan.last_step or (every > 0 and done.step % every == 0)

    def _open(self) -> None:
        plan, world = self._plan, self._world
        console.say(reporting.opening_summary(plan, describe(world.placements, world.backend)))
        load_initial_weights(plan, self._model, self._step.optimizer)
        limit = self._config.model.most_detections
        if self._inference and (warning := limit_warning(self._inference.split, limit)):
            console.warn(warning)
        finished = plan.start.step >= plan.last_step
        self._folder = RunFolder(plan.output, self._config, plan.start.step + 1, finished)
        if finished:
            console.say(
                f"This run finished at step {plan.start.step}. Raise train.epochs or train.steps "
                "to go on, or use another --output to start afresh."
            )

    def _owes_evaluation(self) -> bool:
        """Whether the job was killed between a checkpoint and its evaluation."""
        assert self._folder
        start, scored = self._plan.start, [record["step"] for record in self._folder.evaluations]
        due = start.step > 0 and self._due(start, self._config.train.eval_every)
        return self._inference is not None and due and start.step not in scored

    def _stop_unless_finite(self, outcome: Outcome, done: Progress) -> None:
        if math.isfinite(outcome.loss):
            if math.isfinite(outcome.gradient_norm):
                return
            # In float16, an overflow only means that the loss scale was too high.
            if self._model.precision == "float16" and self._step.optimizer.loss_scale() >= 1:
                return
        losses = np.concatenate(self._world.gather(outcome.image_losses.numpy()))
        examples = self._feed.step_examples(done.position)
        worst_first = np.argsort(-np.nan_to_num(losses, nan=np.inf), kind="stable")
        lines = [f"  {examples[i].name}: {losses[i]:.4g}" for i in worst_first[:_MOST_IMAGES_NAMED]]
        raise RunError(
            f"step {done.step + 1}: the {'gradient' if math.isfinite(outcome.loss) else 'loss'} "
            "is not finite. The step's images, with their losses:\n" + "\n".join(lines) + "\n"
            "If one stands out, check its boxes. Otherwise lower optimizer.learning_rate, raise "
            "optimizer.warmup_steps or set optimizer.clip_norm."
        )

    def _log(self, done: Progress, outcome: Outcome, rate: float, pace: reporting.Pace) -> None:
        steps_per_second, own_wait = pace.take()
        data_wait = max(self._world.gather(own_wait))
        if self._folder is None:
            return
        norm = float(outcome.gradient_norm)
        record = {
            "kind": "train",
            "step": done.step,
            "images": done.position,
            "loss": float(outcome.loss),
            "learning_rate": rate,
            "images_per_second": steps_per_second * self._plan.global_batch,
            "data_wait": data_wait,
            "world_size": self._world.size,
            "global_batch": self._plan.global_batch,
            "gradient_norm": norm if math.isfinite(norm) else None,
            **{f"loss/{name}": float(value) for name, value in outcome.terms.items()},
        }
        self._folder.log(record)
        console.say(reporting.progress_line(record, self._plan))

    def _evaluate(self, done: Progress) -> None:
        assert self._inference
        split, predictions = self._inference.split, self._inference.predict()
        if self._folder is None:
            return
        model = self._config.model
        scores = score(split, predictions, model.detections.limit, masks=model.has_masks)
        self._folder.log({"kind": "val", "step": done.step, "images": done.position, **scores})
        self._folder.show(sample_pictures(split, predictions), done.step)
        console.say(f"step {done.step}: {headline(scores)}")

    def _close(self, done: Progress) -> None:
        assert self._folder
        folder, output = self._folder, self._plan.output
        folder.close()
        lines = [f"checkpoint  {checkpoints.checkpoint_path(output, done.step)}"]
        if (best := folder.best) and folder.evaluations[-1]["step"] == done.step:
            console.say(f"\n{score_table(folder.evaluations[-1])}")
            if best["step"] != done.step:
                path = checkpoints.checkpoint_path(output, best["step"])
                lines.append(f"best        {path} ({headline(best)})")
            lines.append(f"pictures    {folder.pictures}")
        lines.append(f"curves      tensorboard --logdir {output / 'tensorboard'}")
        if self._config.data.path == SHAPES:
            lines.append(
                "\nThat was generated data. For your own COCO or Pascal VOC set, add:\n"
                "  --config retinanet_r18_small --data FOLDER --output runs/mine"
            )
        console.say("\n" + "\n".join(lines))
