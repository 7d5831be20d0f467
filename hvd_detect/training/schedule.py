"""How long a run is, how often it is scored, and its learning rate at each step."""

import bisect
import math

from hvd_detect.config.schema import OptimizerConfig, TrainConfig
from hvd_detect.runs.checkpoints import Progress

_EVALUATIONS = 10
_LEAST_STEPS_BETWEEN = 20


def last_step(config: TrainConfig, images: int, global_batch: int, start: Progress) -> int:
    if config.epochs is None:
        assert config.steps is not None
        return config.steps
    remaining = max(round(config.epochs * images), 1) - start.position
    return start.step + max(math.ceil(remaining / global_batch), 0)


def evaluation_interval(steps: int, global_batch: int, val_images: int) -> int:
    """Returns the steps between evaluations under `train.eval_every=auto`.

    Predicting costs a third of training. So with twice as many images trained on as scored, scoring
    takes at most a seventh of a run.
    """
    affordable = math.ceil(2 * val_images / global_batch)
    return max(math.ceil(steps / _EVALUATIONS), affordable, _LEAST_STEPS_BETWEEN)


def scaled_batch(config: OptimizerConfig, global_batch: int) -> int:
    """Returns the batch that the rate is scaled for."""
    return min(global_batch, config.scaling_limit or global_batch)


def peak_rate(config: OptimizerConfig, global_batch: int) -> float:
    exponent = {"linear": 1.0, "sqrt": 0.5, "none": 0.0}[config.scaling]
    ratio = scaled_batch(config, global_batch) / config.reference_batch
    return config.learning_rate * math.pow(ratio, exponent)


def learning_rate(config: OptimizerConfig, global_batch: int, done: Progress, end: int) -> float:
    """Returns the rate of the step after `done`, in a run whose last step is `end`."""
    # Lengths are in steps at the reference batch, so that they follow the images seen.
    now = done.position / config.reference_batch
    remaining = (end - done.step) * global_batch / config.reference_batch
    decay = _decay(config, now, last=config.decay_end or now + remaining)
    factors = (1.0, *(config.factors or ()))
    factor = factors[bisect.bisect(config.factor_steps or (), now)]
    fraction = _warm_up(config, done.step) * max(decay, config.decay_to) * factor
    return peak_rate(config, global_batch) * fraction


def _decay(config: OptimizerConfig, now: float, last: float) -> float:
    """Returns the fraction of the peak rate that is left, where the decay ends at `last`."""
    elapsed = max(now - config.decay_start, 0)
    length = last - config.decay_start
    progress = min(elapsed / length, 1) if length > 0 else 0
    match config.decay:
        case "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        case "linear":
            return 1 - progress * (1 - config.decay_to)
        case "step":
            return config.decay_factor ** sum(progress >= point for point in config.decay_at)
        case "exponential":
            periods = elapsed / config.decay_steps
            return config.decay_factor ** (math.floor(periods) if config.staircase else periods)
        case "none":
            return 1.0


def _warm_up(config: OptimizerConfig, steps_done: int) -> float:
    if steps_done >= config.warmup_steps:
        return 1.0
    if config.warmup_from is None:
        return (steps_done + 1) / config.warmup_steps
    return config.warmup_from + (1 - config.warmup_from) * steps_done / config.warmup_steps
