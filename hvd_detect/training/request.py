"""What the user asked `train` for. It is read before TensorFlow loads, so typos show at once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from hvd_detect.config import extensions
from hvd_detect.config.loading import Settings, parse_overrides, read_config
from hvd_detect.errors import InputError
from hvd_detect.training.run_names import default_output

if TYPE_CHECKING:
    from hvd_detect.training.loggers import Logger
    from hvd_detect.weights.pretrained.zoo import PipelineReader

# One dataset, or several.
Paths = str | Sequence[str] | None


@dataclass(frozen=True)
class Request:
    from_file: Settings | None
    overrides: Settings
    output: Path
    profile: bool = False
    loggers: tuple["Logger", ...] = ()  # beside ours, and those of train.loggers
    # Changes to `from_file` that follow from the number of ranks. Only rank 0's count.
    fitted: Settings = field(default_factory=dict)
    shipped: frozenset[str] = frozenset()  # the keys of `from_file` that a shipped config sets
    read_pipeline: "PipelineReader | None" = None  # for a model of the zoo in model.init_from
    is_default_output: bool = False
    is_translated: bool = False  # from a pipeline config or old flags

    @property
    def settings(self) -> Settings:
        return (self.from_file or {}) | self.overrides


def make_request(
    config: str | None,
    data: Paths,
    val: Paths,
    output: str | None,
    overrides: Sequence[str],
    profile: bool = False,
) -> Request:
    from_file, shipped = (None, frozenset()) if config is None else read_config(config)
    settings: Settings = {}
    data, val = as_list(data), as_list(val)
    for flag, values in {"--data": data, "--val": val, "--output": as_list(output)}.items():
        if "" in values:
            raise InputError(f"{flag} is empty. Is a shell variable unset?")
    if output and "://" in output:
        raise InputError(
            f"{output}: a run's folder must be on a disk or a mount. Name one, and copy it there."
        )
    if data:
        # A config's own validation data belongs to its own training data.
        settings |= {"data.path": data[0], "data.more": tuple(data[1:]) or None}
        settings |= {"data.val": None, "data.more_val": None}
    if val:
        settings |= {"data.val": val[0], "data.more_val": tuple(val[1:]) or None}
    settings |= parse_overrides(overrides)
    extensions.allow(name for _, name in extensions.named_in((from_file or {}) | settings))
    folder = (
        Path(output).expanduser()
        if output
        else default_output((from_file or {}) | settings, config)
    )
    return Request(
        from_file, settings, folder, profile, shipped=shipped, is_default_output=not output
    )


def as_list(paths: Paths) -> list[str]:
    return [paths] if isinstance(paths, str) else list(paths or ())
