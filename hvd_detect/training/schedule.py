"""How the batch is divided, how long a run is, and its learning rate. All pure."""

import math
from dataclasses import dataclass

from hvd_detect.config.schema import OptimizerConfig, TrainConfig
from hvd_detect.errors import InputError

PerRank = int | tuple[int, ...] | None


@dataclass(frozen=True)
class Progress:
    step: int = 0  # steps finished
    position: int = 0  # images taken from the stream


def divide_batch(config: TrainConfig, ranks: int, kept_batch: int | None = None) -> tuple[int, ...]:
    """Each rank's share of a step. `kept_batch` is the global batch that a resumed run keeps."""
    asked = config.batch_per_rank
    if isinstance(asked, tuple) and len(asked) == ranks and kept_batch in (None, sum(asked)):
        return asked
    total = kept_batch or config.global_batch
    if total:
        return tuple(total // ranks + (rank < total % ranks) for rank in range(ranks))
    if isinstance(asked, int):
        return (asked,) * ranks
    raise InputError(
        f"train.batch_per_rank lists {len(asked or ())} shares, but there are {ranks} ranks. "
        "Give one per rank, or a single number."
    )


def divide_share(share: int, micro_batch: int | None) -> tuple[int, int]:
    """The number of passes and the images in each. Spare places are filled, and weigh nothing."""
    passes = math.ceil(max(share, 1) / (micro_batch or max(share, 1)))
    return passes, math.ceil(max(share, 1) / passes)


def last_step(config: TrainConfig, images: int, global_batch: int, start: Progress) -> int:
    if config.epochs is None:
        assert config.steps is not None
        return config.steps
    remaining = max(round(config.epochs * images), 1) - start.position
    return start.step + max(math.ceil(remaining / global_batch), 0)


def peak_rate(config: OptimizerConfig, global_batch: int) -> float:
    exponent = {"linear": 1.0, "sqrt": 0.5, "none": 0.0}[config.scaling]
    return config.learning_rate * math.pow(global_batch / config.reference_batch, exponent)


def learning_rate(config: OptimizerConfig, global_batch: int, done: Progress, end: int) -> float:
    """The rate of the step after `done`, in a run whose last step is `end`."""
    seen = done.position / (done.position + (end - done.step) * global_batch)
    decay = {
        "cosine": (1 + math.cos(math.pi * seen)) / 2,
        "step": config.decay_factor ** sum(seen >= point for point in config.decay_at),
        "none": 1.0,
    }[config.decay]
    warmup = min(1.0, (done.step + 1) / max(config.warmup_steps, 1))
    return peak_rate(config, global_batch) * warmup * decay
