"""The optimizer and the schedule of a pipeline config."""

from collections.abc import Sequence

from hvd_detect.config.loading import Settings
from hvd_detect.od_api.field_verdicts import Fields

_OPTIMIZERS = {"momentum_optimizer": "sgd", "rms_prop_optimizer": "rmsprop"}
_OPTIMIZERS |= {"adam_optimizer": "adam"}


def translate_optimizer(section: Fields, scores_average: bool) -> Settings:
    kind, options = section.one_of(*_OPTIMIZERS)
    settings: Settings = {"optimizer.type": _OPTIMIZERS[kind], "optimizer.warmup_steps": 0}
    if kind == "adam_optimizer":
        settings |= {"optimizer.adam_epsilon": options.epsilon, "optimizer.scaling": "sqrt"}
    else:
        settings["optimizer.momentum"] = options.momentum_optimizer_value
    if kind == "rms_prop_optimizer":
        settings |= {
            "optimizer.rmsprop_decay": options.decay,
            "optimizer.rmsprop_epsilon": options.epsilon,
        }
    if section.use_moving_average and scores_average:
        settings["optimizer.ema_decay"] = section.moving_average_decay
    elif section.use_moving_average:
        why = "without eval_config.use_moving_averages, nothing would read the average"
        section.ignore("use_moving_average moving_average_decay", why)
    else:
        section.ignore("moving_average_decay", "no average is kept")
    name, schedule = options.learning_rate.one_of(*_SCHEDULES)
    return settings | _SCHEDULES[name](schedule)


def _rate(options: Fields, name: str) -> float:
    if not (rate := getattr(options, name)) >= 0:
        options.refuse(name, "a rate must not be below 0.")
    return rate


def _steps(rates: Sequence[float], steps: Sequence[int] = ()) -> Settings:
    """The first rate, and from each of those steps on, the next. Any of them may be zero."""
    base = next(filter(None, rates), 1.0)
    changes = list(zip((0, *steps), rates, strict=True))[rates[0] == base :]
    settings: Settings = {"optimizer.learning_rate": base, "optimizer.decay": "none"}
    if changes:
        settings["optimizer.factor_steps"] = tuple(step for step, _ in changes)
        settings["optimizer.factors"] = tuple(rate / base for _, rate in changes)
    return settings


def _constant(options: Fields) -> Settings:
    return _steps([_rate(options, "learning_rate")])


def _cosine(options: Fields) -> Settings:
    rate, warmup, end = (
        _rate(options, "learning_rate_base"),
        options.warmup_steps,
        options.total_steps,
    )
    start, first = warmup + options.hold_base_rate_steps, options.warmup_learning_rate
    if end < warmup:
        options.refuse("total_steps", f"the warm-up lasts until step {warmup}. Lower warmup_steps.")
    if not rate:
        return _steps([rate])
    warming = {"optimizer.warmup_steps": warmup, "optimizer.warmup_from": first / rate}
    if end <= start:
        # No step is left for the cosine.
        return _steps([rate, 0], [end + 1]) | warming
    decay = {
        "optimizer.decay": "cosine",
        "optimizer.decay_start": start,
        "optimizer.decay_end": end,
    }
    return _steps([rate]) | warming | decay


def _exponential(options: Fields) -> Settings:
    rate, least = _rate(options, "initial_learning_rate"), options.min_learning_rate
    burn_in = max(options.burnin_learning_rate, least) if options.burnin_learning_rate else 0
    if not rate or (least >= rate and options.decay_factor <= 1):
        return _steps([burn_in, least], [options.burnin_steps]) if burn_in else _steps([least])
    settings = {
        "optimizer.learning_rate": rate,
        "optimizer.decay": "exponential",
        "optimizer.decay_steps": options.decay_steps,
        "optimizer.decay_factor": options.decay_factor,
        "optimizer.staircase": options.staircase,
        "optimizer.decay_start": options.burnin_steps,
        "optimizer.decay_to": least / rate,
    }
    if burn_in:
        settings["optimizer.factor_steps"] = 0, options.burnin_steps
        settings["optimizer.factors"] = burn_in / max(rate, least), 1
    return settings


def _manual(options: Fields) -> Settings:
    steps = [each.step for each in options.schedule]
    rates = [_rate(each, "learning_rate") for each in options.schedule]
    first = _rate(options, "initial_learning_rate")
    if steps != sorted(set(steps)):
        options.refuse("initial_learning_rate", "the steps of its schedule do not rise. Sort them.")
    if not (options.warmup and steps):
        return _steps([first, *rates], steps)
    if not rates[0]:
        # Our warm-up is a fraction of the rate that it ends at.
        falling = [first * (1 - step / steps[0]) for step in range(steps[0])]
        return _steps([*falling, *rates], [*range(1, steps[0]), *steps])
    warming = {"optimizer.warmup_steps": steps[0], "optimizer.warmup_from": first / rates[0]}
    return _steps(rates, steps[1:]) | warming


_SCHEDULES = {
    "cosine_decay_learning_rate": _cosine,
    "exponential_decay_learning_rate": _exponential,
    "manual_step_learning_rate": _manual,
    "constant_learning_rate": _constant,
}
