"""What a run's evaluations say of it: when to score, and what to try."""

import math
from collections.abc import Sequence

from hvd_detect.config.schema import Config
from hvd_detect.runs.folder import Record, main_score

_EVALUATIONS, _LEAST_STEPS_BETWEEN = 10, 20
# Below this AP50 or top-1, a model is of no use.
_POOR = 0.3
# Differences of the main score that are more than another seed gives.
_CLEAR_RISE, _CLEAR_FALL = 0.02, 0.03


def evaluation_interval(steps: int, global_batch: int, val_images: int) -> int:
    """What `train.eval_every=auto` means.

    Predicting costs a third of training. So with twice as many images trained on as scored, scoring
    takes at most a seventh of a run.
    """
    affordable = math.ceil(2 * val_images / global_batch)
    return max(math.ceil(steps / _EVALUATIONS), affordable, _LEAST_STEPS_BETWEEN)


def advice(evaluations: Sequence[Record], config: Config, stopped_early: bool) -> str | None:
    """A closing line, if the last score is poor, was still rising or has fallen from the best."""
    last, best = evaluations[-1], max(evaluations, key=main_score)
    if not (rough := [last[key] for key in ("bbox/AP50", "top1") if key in last]):
        return None
    # The rate decays to nothing, so the last evaluations are level in any run.
    earlier = [main_score(each) for each in evaluations if each["step"] <= 0.7 * last["step"]]
    steps, epochs = config.train.steps or 0, config.train.epochs
    longer = f"train.epochs={2 * epochs:g}" if epochs else f"train.steps={2 * steps}"
    longer = "train.patience=none" if stopped_early else longer
    if main_score(best) - main_score(last) > _CLEAR_FALL:
        return (
            f"The score was higher at step {best['step']}, which suggests overfitting. Give --best "
            "to evaluate, predict and export. More images or stronger data.augment may help."
        )
    if rough[0] < _POOR:
        recipe = "--config auto_small or " if _could_use_auto(config, last) else ""
        return (
            "The score is poor. Look at the pictures, and at the labels with check_data --report. "
            f"If those are right, try {recipe}{longer} in a new --output, and for small objects "
            "a larger data.size."
        )
    if earlier and not stopped_early and main_score(last) - max(earlier) > _CLEAR_RISE:
        return f"The score was still rising. For a higher one, run the same command with {longer}."
    return None


def _could_use_auto(config: Config, scores: Record) -> bool:
    return config.train.recipe == "fixed" and "top1" not in scores
