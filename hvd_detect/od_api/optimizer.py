"""Translates the optimizer and the learning rate schedule of a pipeline config."""

from collections.abc import Sequence

from hvd_detect.config.loading import Settings
from hvd_detect.od_api.field_verdicts import Section

_OPTIMIZERS = {
    "momentum_optimizer": "sgd",
    "rms_prop_optimizer": "rmsprop",
    "adam_optimizer": "adam",
}


def translate_optimizer(section: Section, is_average_scored: bool) -> Settings:
    """Translates `train_config.optimizer`. The weights' average is kept only if it is scored."""
    kind, options = section.one_of(*_OPTIMIZERS)
    settings: Settings = {"optimizer.type": _OPTIMIZERS[kind], "optimizer.warmup_steps": 0}
    if kind == "adam_optimizer":
        settings["optimizer.adam_epsilon"] = options.epsilon
        settings["optimizer.scaling"] = "sqrt"
    else:
        settings["optimizer.momentum"] = options.momentum_optimizer_value
    if kind == "rms_prop_optimizer":
        settings["optimizer.rmsprop_decay"] = options.decay
        settings["optimizer.rmsprop_epsilon"] = options.epsilon

    if not section.use_moving_average:
        section.ignore("moving_average_decay", "no average is kept")
    elif is_average_scored:
        settings["optimizer.ema_decay"] = section.moving_average_decay
    else:
        why = "without eval_config.use_moving_averages, nothing would read the average"
        section.ignore("use_moving_average moving_average_decay", why)

    name, schedule = options.learning_rate.one_of(*_SCHEDULES)
    return settings | _SCHEDULES[name](schedule)


def _read_rate(schedule: Section, name: str) -> float:
    rate = getattr(schedule, name)
    if not rate >= 0:  # NaN is refused too
        schedule.refuse(name, "a rate must not be below 0.")
    return rate


def _piecewise_constant(rates: Sequence[float], boundaries: Sequence[int] = ()) -> Settings:
    """Returns a schedule that starts at the first rate, and takes the next at each boundary."""
    # Our schedule is one base rate with factors, so the base must not be zero.
    base = next((rate for rate in rates if rate), 1.0)
    changes = list(zip((0, *boundaries), rates, strict=True))
    if rates[0] == base:
        del changes[0]
    settings: Settings = {"optimizer.learning_rate": base, "optimizer.decay": "none"}
    if changes:
        settings["optimizer.factor_steps"] = tuple(step for step, _ in changes)
        settings["optimizer.factors"] = tuple(rate / base for _, rate in changes)
    return settings


def _warmup(steps: int, first_rate: float, last_rate: float) -> Settings:
    return {"optimizer.warmup_steps": steps, "optimizer.warmup_from": first_rate / last_rate}


def _constant(schedule: Section) -> Settings:
    return _piecewise_constant([_read_rate(schedule, "learning_rate")])


def _cosine(schedule: Section) -> Settings:
    rate = _read_rate(schedule, "learning_rate_base")
    first_rate = schedule.warmup_learning_rate
    warmup_steps = schedule.warmup_steps
    decay_start = warmup_steps + schedule.hold_base_rate_steps
    decay_end = schedule.total_steps
    if decay_end < warmup_steps:
        fix = f"the warm-up lasts until step {warmup_steps}. Lower warmup_steps."
        schedule.refuse("total_steps", fix)
    if not rate:
        return _piecewise_constant([rate])
    warmup = _warmup(warmup_steps, first_rate, rate)
    if decay_end <= decay_start:
        # No step is left for the cosine.
        return _piecewise_constant([rate, 0], [decay_end + 1]) | warmup
    decay = {
        "optimizer.decay": "cosine",
        "optimizer.decay_start": decay_start,
        "optimizer.decay_end": decay_end,
    }
    return _piecewise_constant([rate]) | warmup | decay


def _exponential(schedule: Section) -> Settings:
    rate = _read_rate(schedule, "initial_learning_rate")
    min_rate = schedule.min_learning_rate
    burn_in_rate = 0
    if schedule.burnin_learning_rate:
        burn_in_rate = max(schedule.burnin_learning_rate, min_rate)

    stays_at_minimum = not rate or (min_rate >= rate and schedule.decay_factor <= 1)
    if stays_at_minimum and burn_in_rate:
        return _piecewise_constant([burn_in_rate, min_rate], [schedule.burnin_steps])
    if stays_at_minimum:
        return _piecewise_constant([min_rate])
    settings = {
        "optimizer.learning_rate": rate,
        "optimizer.decay": "exponential",
        "optimizer.decay_steps": schedule.decay_steps,
        "optimizer.decay_factor": schedule.decay_factor,
        "optimizer.staircase": schedule.staircase,
        "optimizer.decay_start": schedule.burnin_steps,
        "optimizer.decay_to": min_rate / rate,
    }
    if burn_in_rate:
        settings["optimizer.factor_steps"] = (0, schedule.burnin_steps)
        settings["optimizer.factors"] = (burn_in_rate / max(rate, min_rate), 1)
    return settings


def _manual(schedule: Section) -> Settings:
    boundaries = [change.step for change in schedule.schedule]
    later_rates = [_read_rate(change, "learning_rate") for change in schedule.schedule]
    first_rate = _read_rate(schedule, "initial_learning_rate")
    if boundaries != sorted(set(boundaries)):
        fix = "the steps of its schedule do not rise. Sort them."
        schedule.refuse("initial_learning_rate", fix)
    if not (schedule.warmup and boundaries):
        return _piecewise_constant([first_rate, *later_rates], boundaries)

    # The warm-up lasts until the first boundary, and ends at that boundary's rate.
    warmup_steps = boundaries[0]
    warmed_rate = later_rates[0]
    if not warmed_rate:
        # Our warm-up is a fraction of the rate that it ends at, so one to zero goes step by step.
        falling = [first_rate * (1 - step / warmup_steps) for step in range(warmup_steps)]
        return _piecewise_constant([*falling, *later_rates], [*range(1, warmup_steps), *boundaries])
    warmup = _warmup(warmup_steps, first_rate, warmed_rate)
    return _piecewise_constant(later_rates, boundaries[1:]) | warmup


_SCHEDULES = {
    "cosine_decay_learning_rate": _cosine,
    "exponential_decay_learning_rate": _exponential,
    "manual_step_learning_rate": _manual,
    "constant_learning_rate": _constant,
}
