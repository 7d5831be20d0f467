"""What every importer returns."""

from typing import NamedTuple

import numpy as np

from hvd_detect.config.schema import ModelConfig


class Imported(NamedTuple):
    source: str
    arrays: dict[str, np.ndarray]  # under our names, and in our layouts
    # Where the source is a whole model of ours, its settings and classes.
    config: ModelConfig | None = None
    classes: tuple[str, ...] | None = None
