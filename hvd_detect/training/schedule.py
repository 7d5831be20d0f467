"""How long a run is, and its learning rate. All pure."""

import bisect
import math

from hvd_detect.config.schema import OptimizerConfig, TrainConfig
from hvd_detect.runs.checkpoints import Progress


def last_step(config: TrainConfig, images: int, global_batch: int, start: Progress) -> int:
    if config.epochs is None:
        assert config.steps is not None
        return config.steps
    remaining = max(round(config.epochs * images), 1) - start.position
    return start.step + max(math.ceil(remaining / global_batch), 0)


def scaled_batch(config: OptimizerConfig, global_batch: int) -> int:
    """The batch that the rate is scaled for."""
    return min(global_batch, config.scaling_limit or global_batch)


def peak_rate(config: OptimizerConfig, global_batch: int) -> float:
    exponent = {"linear": 1.0, "sqrt": 0.5, "none": 0.0}[config.scaling]
    ratio = scaled_batch(config, global_batch) / config.reference_batch
    return config.learning_rate * math.pow(ratio, exponent)


def learning_rate(config: OptimizerConfig, global_batch: int, done: Progress, end: int) -> float:
    """The rate of the step after `done`, in a run whose last step is `end`."""
    # Lengths are in steps at the reference batch, so that they follow the images seen.
    now = done.position / config.reference_batch
    last = config.decay_end or now + (end - done.step) * global_batch / config.reference_batch
    elapsed = max(now - config.decay_start, 0)
    seen = min(elapsed / (last - config.decay_start), 1) if last > config.decay_start else 0
    periods = elapsed / config.decay_steps
    decay = {
        "cosine": (1 + math.cos(math.pi * seen)) / 2,
        "linear": 1 - seen * (1 - config.decay_to),
        "step": config.decay_factor ** sum(seen >= point for point in config.decay_at),
        "exponential": config.decay_factor ** (periods // 1 if config.staircase else periods),
        "none": 1.0,
    }[config.decay]
    factor = (1.0, *(config.factors or ()))[bisect.bisect(config.factor_steps or (), now)]
    fraction = _warm_up(config, done.step) * max(decay, config.decay_to) * factor
    return peak_rate(config, global_batch) * fraction


def _warm_up(config: OptimizerConfig, steps_done: int) -> float:
    if steps_done >= config.warmup_steps:
        return 1.0
    if config.warmup_from is None:
        return (steps_done + 1) / config.warmup_steps
    return config.warmup_from + (1 - config.warmup_from) * steps_done / config.warmup_steps
