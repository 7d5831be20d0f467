"""What every importer returns."""

from typing import NamedTuple

import numpy as np


class Weights(NamedTuple):
    source: str
    arrays: dict[str, np.ndarray]  # under our names, and in our layouts
    # Where the source is a whole model: its classes, and what to do if it is another kind.
    classes: tuple[str, ...] | None = None
    advice: str = ""
    # It knows objects in general, so even a list of new classes starts from its class layers.
    is_general: bool = False
    unused: tuple[str, ...] = ()  # the source's layers that the model has no place for
