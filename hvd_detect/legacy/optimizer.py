"""The optimizer and the schedule of a pipeline config."""

from hvd_detect.config.loading import Settings
from hvd_detect.legacy.fields import Fields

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
    if not (rate := getattr(options, name)) > 0:
        options.refuse(name, "a rate must be above 0.")
    return rate


def _constant(options: Fields) -> Settings:
    return {"optimizer.learning_rate": _rate(options, "learning_rate"), "optimizer.decay": "none"}


def _cosine(options: Fields) -> Settings:
    rate, start = (
        _rate(options, "learning_rate_base"),
        options.warmup_steps + options.hold_base_rate_steps,
    )
    if options.total_steps <= start:
        options.refuse("total_steps", f"the warm-up lasts until step {start}. Lower warmup_steps.")
    return {
        "optimizer.learning_rate": rate,
        "optimizer.warmup_steps": options.warmup_steps,
        "optimizer.warmup_from": options.warmup_learning_rate / rate,
        "optimizer.decay": "cosine",
        "optimizer.decay_start": start,
        "optimizer.decay_end": options.total_steps,
    }


def _exponential(options: Fields) -> Settings:
    rate = _rate(options, "initial_learning_rate")
    settings = {
        "optimizer.learning_rate": rate,
        "optimizer.decay": "exponential",
        "optimizer.decay_steps": options.decay_steps,
        "optimizer.decay_factor": options.decay_factor,
        "optimizer.staircase": options.staircase,
        "optimizer.decay_start": options.burnin_steps,
        "optimizer.decay_to": options.min_learning_rate / rate,
    }
    if burn_in := options.burnin_learning_rate:
        settings["optimizer.factor_steps"] = 0, options.burnin_steps
        settings["optimizer.factors"] = max(burn_in, options.min_learning_rate) / rate, 1
    return settings


def _manual(options: Fields) -> Settings:
    changes = [(each.step, each.learning_rate) for each in options.schedule]
    steps = [step for step, _ in changes]
    if steps != sorted(set(steps)):
        options.refuse("initial_learning_rate", "the steps of its schedule do not rise. Sort them.")
    settings: Settings = {"optimizer.decay": "none"}
    if options.warmup and changes:
        (steps_to_peak, rate), *changes = changes
        if rate <= 0:
            options.refuse("warmup", "the rate that it rises to is not above 0.")
        settings["optimizer.warmup_steps"] = steps_to_peak
        settings["optimizer.warmup_from"] = options.initial_learning_rate / rate
    else:
        rate = _rate(options, "initial_learning_rate")
    if changes:
        settings["optimizer.factor_steps"] = tuple(step for step, _ in changes)
        settings["optimizer.factors"] = tuple(each / rate for _, each in changes)
    return settings | {"optimizer.learning_rate": rate}


_SCHEDULES = {
    "cosine_decay_learning_rate": _cosine,
    "exponential_decay_learning_rate": _exponential,
    "manual_step_learning_rate": _manual,
    "constant_learning_rate": _constant,
}
