"""What a run prints: its opening summary, its progress lines and its closing advice."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.config.schema import Config
from hvd_detect.models.registry import has_norm, spec_of
from hvd_detect.nn.scope import Variables
from hvd_detect.runs.folder import Record, main_score, noise
from hvd_detect.system.console import counted
from hvd_detect.system.memory import PeakMemory
from hvd_detect.training.planning.batch_recipe import FEWEST_STEPS
from hvd_detect.training.planning.plan import Plan
from hvd_detect.training.schedule import peak_rate, scaled_batch
from hvd_detect.training.step.replica import Step

# A run starves if it waits for images for this fraction of so many seconds.
_STARVING = 0.15
_STARVING_SECONDS = 30
# Below this AP50 or top-1, a model is of no use.
_POOR = 0.3
# Differences of the main score that are more than another seed gives. They must also exceed the
# noise of the validation data.
_CLEAR_RISE = 0.02
_CLEAR_FALL = 0.03
# The variables with these names follow the data, and are not a model's parameters.
_STATISTICS = ("mean", "variance", "reach")
_DATE_AND_TIME = "%Y-%m-%d %H:%M:%S"


class Interval:
    """The steps since the last progress line, without the evaluations and saves between them."""

    def __init__(self) -> None:
        self._steps = 0
        self.seconds = 0.0
        self._waiting = 0.0
        self._losses: defaultdict[str, float] = defaultdict(float)

    def add(self, step: Step) -> None:
        self._steps += 1
        self.seconds += step.seconds
        self._waiting += step.data_seconds
        self._losses["loss"] += step.metrics.loss
        for name, term in step.metrics.terms.items():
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
        self._threads = threads
        self._seconds = 0.0
        self._has_warned = False

    def add(self, data_wait: float, seconds: float) -> str | None:
        """Returns a warning, once, when the wait has stayed high."""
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
    model = plan.config.model
    train, val = plan.dataset.train, plan.dataset.val
    origin = model.init_from or ("from scratch" if model.weights == "none" else model.weights)
    classes = counted(len(train.classes), "class", "es")
    tiles = " tiles" if plan.config.data.tile else ""
    images = f"{len(train.examples)} train{tiles} / {len(val.examples) if val else 0} val images"
    lines = [
        f"{model_title(model)} ({origin}), {classes}, {images}",
        ranks,
        f"{batch_sum(plan)}    {_rate(plan)}",
    ]
    if features := _features(plan):
        lines.append("    ".join(features))
    epochs = plan.last_position / len(train.examples)
    resumed = f", resuming after step {plan.start.step}" if plan.start.step else ""
    lines.append(
        f"{plan.last_step} steps ({epochs:.1f} epochs) {arithmetic(plan.config)}, "
        f"into {plan.output}{resumed}"
    )
    return "\n".join(lines)


def size_and_start(weights: Variables, started: float) -> str:
    """Returns a line with the model's number of parameters, and the time at which the job began."""
    parameters = 0
    trained = 0
    for name, variable in weights.items():
        size = math.prod(variable.shape)
        if variable.trainable:
            trained += size
        is_statistic = size == 1 or name.rpartition("/")[2] in _STATISTICS
        if variable.trainable or not is_statistic:
            parameters += size
    share = "all" if trained == parameters else f"{trained:,}"
    start = time.strftime(_DATE_AND_TIME, time.localtime(started))
    return f"{parameters:,} parameters, {share} of them trained    started {start}"


def with_time(line: str) -> str:
    """Puts the time of day before a line, for whoever reads the log later."""
    return f"{time.strftime('%H:%M:%S')}  {line}"


def time_taken(started: float) -> str:
    taken = timedelta(seconds=round(time.time() - started))
    return f"{taken} in total for this job, which ended {time.strftime(_DATE_AND_TIME)}"


def memory_used(peaks: Sequence[PeakMemory]) -> str:
    """Words the most memory that any rank has used. `peaks` has one for each rank."""
    text = f"a peak of {max(peak.host for peak in peaks) / 1e9:.1f} GB of RAM"
    if on_gpu := max(peak.gpu for peak in peaks):
        text += f", and {on_gpu / 1e9:.1f} GB of GPU memory"
    return text if len(peaks) == 1 else f"{text}, for one rank"


def _features(plan: Plan) -> list[str]:
    model = plan.config.model
    features = []
    if has_norm(model, "ghost"):
        features.append(f"ghost norm over {model.ghost_size} images")
    if has_norm(model, "sync"):
        features.append("sync norm")
    if model.quantisation.enabled:
        features.append(f"8 bits after step {model.quantisation.delay}")
    if plan.config.train.allreduce_precision == "float16" and len(plan.local_batches) > 1:
        features.append("all-reduce in float16")
    if plan.config.optimizer.ema_decay:
        features.append("averaged weights are scored")
    return features


def model_title(model: ModelConfig) -> str:
    return f"{spec_of(model).describe(model)}, {model.backbone}"


def arithmetic(config: Config) -> str:
    compiler = " under XLA" if config.train.xla else ""
    return f"at {config.data.size} px in {config.train.precision}{compiler}"


def progress_line(record: Record, plan: Plan) -> str:
    step = record["step"]
    speed = record["images_per_second"]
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
    """Spells out how the local batches add up to the global one."""
    batches = plan.local_batches
    even = len(set(batches)) == 1
    parts = f"{batches[0]} per rank x {len(batches)}" if even else " + ".join(map(str, batches))
    passes, size = plan.passes(max(batches))
    return f"batch {parts} = {plan.global_batch}" + (f", {size} per pass" if passes > 1 else "")


def advice(evaluations: Sequence[Record], config: Config, stopped_early: bool) -> str | None:
    """Returns a closing line, if the last score is poor, was still rising or has fallen."""
    last = evaluations[-1]
    best = max(evaluations, key=main_score)
    lenient_score = last.get("bbox/AP50", last.get("top1"))
    if lenient_score is None:
        return None
    longer = _longer(config, last["step"], stopped_early)
    if main_score(best) - main_score(last) > max(_CLEAR_FALL, noise(last)):
        return (
            f"The score was higher at step {best['step']}, which suggests overfitting. Give --best "
            "to evaluate, predict and export. More images or stronger data.augment may help."
        )
    if lenient_score < _POOR:
        could_use_auto = config.train.recipe == "fixed" and "top1" not in last
        recipe = "--config auto_small or " if could_use_auto else ""
        return (
            "The score is poor. Look at the pictures, and at the labels with check_data --report. "
            f"If those are right, try {recipe}{longer} in a new --output."
        )
    # The rate decays to nothing, so the last evaluations are level in any run.
    earlier = [main_score(each) for each in evaluations if each["step"] <= 0.7 * last["step"]]
    rise = main_score(last) - max(earlier, default=math.inf)
    if not stopped_early and rise > max(_CLEAR_RISE, noise(last)):
        return f"The score was still rising. For a higher one, run the same command with {longer}."
    return None


def _longer(config: Config, steps: int, stopped_early: bool) -> str:
    """Returns the override that makes a run of so many steps longer, and long enough to learn."""
    if stopped_early:
        return "train.patience=none"
    factor = max(2, math.ceil(FEWEST_STEPS / steps))
    if config.train.epochs:
        return f"train.epochs={factor * config.train.epochs:g}"
    return f"train.steps={factor * steps}"


def _rate(plan: Plan) -> str:
    config = plan.config.optimizer
    ratio = f"{scaled_batch(config, plan.global_batch)}/{config.reference_batch}"
    factor = {"linear": f"x {ratio} = ", "sqrt": f"x sqrt({ratio}) = ", "none": ""}[config.scaling]
    base = f"{config.learning_rate:g} " if factor else ""
    return (
        f"learning rate {base}{factor}{peak_rate(config, plan.global_batch):.3g}, "
        f"warm-up {config.warmup_steps} steps"
    )
