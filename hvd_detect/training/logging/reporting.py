"""The words and numbers that a run reports."""

from collections import defaultdict
from datetime import timedelta

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.config.schema import Config
from hvd_detect.models.registry import has_norm, spec_of
from hvd_detect.runs.folder import Record
from hvd_detect.system.console import counted
from hvd_detect.training.planning.plan import Plan
from hvd_detect.training.schedule import peak_rate, scaled_batch
from hvd_detect.training.step.replica import Step

# A run starves if it waits for images for this fraction of so many seconds.
_STARVING, _STARVING_SECONDS = 0.15, 30


class Interval:
    """The steps since the last progress line, without the evaluations and saves between them."""

    def __init__(self) -> None:
        self._steps, self.seconds, self._waiting = 0, 0.0, 0.0
        self._losses: defaultdict[str, float] = defaultdict(float)

    def add(self, step: Step) -> None:
        self._steps += 1
        self.seconds += step.seconds
        self._waiting += step.data_seconds
        self._losses["loss"] += step.outcome.loss
        for name, term in step.outcome.terms.items():
            self._losses[f"loss/{name}"] += term

    @property
    def steps_per_second(self) -> float:
        return self._steps / self.seconds

    @property
    def data_wait(self) -> float:
        return self._waiting / self.seconds

    @property
    def mean_losses(self) -> dict[str, float]:
        return {key: total / self._steps for key, total in self._losses.items()}


class Starvation:
    """Watches the share of time that a run waits for its images."""

    def __init__(self, threads: int) -> None:
        self._threads, self._seconds, self._has_warned = threads, 0.0, False

    def add(self, data_wait: float, seconds: float) -> str | None:
        """A warning, once, when it has stayed high."""
        self._seconds = self._seconds + seconds if data_wait > _STARVING else 0.0
        if self._seconds < _STARVING_SECONDS or self._has_warned:
            return None
        self._has_warned = True
        return (
            f"a rank waits for images {data_wait:.0%} of the time, with "
            f"{counted(self._threads, 'core')} to load them. Give each rank more (SLURM: "
            "--cpus-per-task; mpirun: --bind-to none), or copy the images to a local disk. "
            "docs/speed.md says how many cores a GPU needs."
        )


def opening_summary(plan: Plan, ranks: str) -> str:
    model, train, val = plan.config.model, plan.dataset.train, plan.dataset.val
    origin = model.init_from or ("from scratch" if model.weights == "none" else model.weights)
    resumed = f", resuming after step {plan.start.step}" if plan.start.step else ""
    is_float16 = plan.config.train.allreduce_precision == "float16" and len(plan.local_batches) > 1
    features = {
        f"ghost norm over {model.ghost_size} images": has_norm(model, "ghost"),
        "sync norm": has_norm(model, "sync"),
        f"8 bits after step {model.quantisation.delay}": model.quantisation.enabled,
        "all-reduce in float16": is_float16,
        "averaged weights are scored": plan.config.optimizer.ema_decay,
    }
    used = "    ".join(name for name, is_on in features.items() if is_on)
    return "\n".join(
        [
            f"{model_title(model)} ({origin}), "
            f"{counted(len(train.classes), 'class', 'es')}, {len(train.examples)} train"
            f"{' tiles' if plan.config.data.tile else ''} / "
            f"{len(val.examples) if val else 0} val images",
            ranks,
            f"{batch_sum(plan)}    {_rate(plan)}",
            *([used] if used else []),
            f"{plan.last_step} steps ({plan.last_position / len(train.examples):.1f} epochs) "
            f"{arithmetic(plan.config)}, into {plan.output}{resumed}",
        ]
    )


def model_title(model: ModelConfig) -> str:
    return f"{spec_of(model).describe(model)}, {model.backbone}"


def arithmetic(config: Config) -> str:
    compiler = " under XLA" if config.train.xla else ""
    return f"at {config.data.size} px in {config.train.precision}{compiler}"


def progress_line(record: Record, plan: Plan) -> str:
    step, speed = record["step"], record["images_per_second"]
    epoch = record["images"] / len(plan.dataset.train.examples)
    line = (
        f"step {step:{len(str(plan.last_step))}}/{plan.last_step}  epoch {epoch:4.1f}  "
        f"loss {record['loss']:6.3f}  rate {record['learning_rate']:.1e}"
    )
    if step == plan.start.step + 1:
        return f"{line}  (compiled in {plan.global_batch / speed:.0f} s)"
    left = timedelta(seconds=round((plan.last_step - step) * plan.global_batch / speed))
    return f"{line}  {speed:5.1f} images/s  data wait {record['data_wait']:3.0%}  {left} left"


def batch_sum(plan: Plan) -> str:
    batches = plan.local_batches
    even = len(set(batches)) == 1
    parts = f"{batches[0]} per rank x {len(batches)}" if even else " + ".join(map(str, batches))
    passes, size = plan.passes(max(batches))
    return f"batch {parts} = {plan.global_batch}" + (f", {size} per pass" if passes > 1 else "")


def _rate(plan: Plan) -> str:
    config = plan.config.optimizer
    ratio = f"{scaled_batch(config, plan.global_batch)}/{config.reference_batch}"
    factor = {"linear": f"x {ratio} = ", "sqrt": f"x sqrt({ratio}) = ", "none": ""}[config.scaling]
    base = f"{config.learning_rate:g} " if factor else ""
    return (
        f"learning rate {base}{factor}{peak_rate(config, plan.global_batch):.3g}, "
        f"warm-up {config.warmup_steps} steps"
    )
