"""What every importer returns to the loader."""

from typing import NamedTuple

import numpy as np

# A model's tensors by name.
Arrays = dict[str, np.ndarray]


class Weights(NamedTuple):
    source: str  # the file or the name, as messages give it
    arrays: Arrays  # under our names, and in our layouts
    # The source's classes, where it is a whole model that names them.
    classes: tuple[str, ...] | None = None
    # What the user can do if that whole model turns out to be of another kind.
    advice: str = ""
    # Whether it knows objects in general, so that even new classes start from its class layers.
    is_general: bool = False
    # The source's layers that the model has no place for.
    unused: tuple[str, ...] = ()
