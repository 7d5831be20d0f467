"""The images that an export is calibrated and checked on."""

from collections.abc import Iterator

import numpy as np

from hvd_detect.data.formats.layouts import SHAPES, find_splits
from hvd_detect.data.formats.reading import ReadOptions
from hvd_detect.data.images import load_picture
from hvd_detect.data.joining import join
from hvd_detect.data.loading.canvas import Size
from hvd_detect.data.problems import DataError
from hvd_detect.data.tiles import as_tiles
from hvd_detect.errors import InputError
from hvd_detect.inference.image_lists import list_inputs, skipped
from hvd_detect.runs.checkpoints import State
from hvd_detect.system import console


class Samples:
    def __init__(self, state: State, images: str | None, needed: bool) -> None:
        """`images` is a folder, or else they are the run's training data."""
        config = state.config.data
        if images:
            self._split = as_tiles(list_inputs([images]).images, config)
            return
        try:
            if config.path is None:
                raise InputError("it was trained elsewhere.")
            paths = str(config.path), *(config.more or ())
            reading = ReadOptions.of(config, state.targets == "classes")
            self._split = join([find_splits(x, reading)["train"].read() for x in paths])
            self._split = as_tiles(self._split, config)
            load_picture(self._split.examples[0])
        except InputError as error:
            text = f"the run's data cannot be read here: {error}\nName a folder with --images."
            if needed:
                raise InputError(f"--int8 needs sample images, and {text}") from error
            console.warn(f"{text} Generated images stand in.")
            self._split = find_splits(SHAPES)["val"].read()

    def describe(self, most: int) -> str:
        return f"{min(most, len(self._split.examples))} images of {self._split.source}"

    def pixels(self, most: int, size: Size | None = None) -> Iterator[np.ndarray]:
        examples = self._split.examples
        for index in np.linspace(0, len(examples) - 1, min(most, len(examples))).astype(int):
            try:
                picture = load_picture(examples[index])
            except DataError as error:
                console.warn(skipped(str(error)))
                continue
            yield np.asarray(picture.resize(size[::-1]) if size else picture)
