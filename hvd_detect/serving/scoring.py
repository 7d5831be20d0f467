"""Scores an exported file, in its local runtime."""

from dataclasses import replace
from typing import Any

import numpy as np

from hvd_detect.config.loading import Settings, make_config
from hvd_detect.data.dataset import load_for_scoring
from hvd_detect.data.images import load_picture
from hvd_detect.data.problems import DataError
from hvd_detect.distributed.world import World
from hvd_detect.evaluation.extras import Extras
from hvd_detect.evaluation.inference import gather_predictions
from hvd_detect.evaluation.predictions import Prediction
from hvd_detect.evaluation.scores import warn_of_limits
from hvd_detect.evaluation.stored_run import val_record
from hvd_detect.quiet_tensorflow import held_stderr
from hvd_detect.serving.exported import Exported
from hvd_detect.serving.signature import predict_with


def score_exported(
    exported: Exported,
    data: str | None,
    extras: Extras,
    world: World,
    overrides: Settings | None = None,
) -> dict[str, Any] | None:
    state = world.from_chief(exported.read_state)
    config = make_config(overrides or {}, state.config)
    state = replace(state, config=config)
    with held_stderr():
        runner = exported.open_runner(state)
    split = world.from_chief(
        lambda: load_for_scoring(config.data, data, state.past, state.targets),
        "reading the data",
    )
    if world.is_chief:
        warn_of_limits(config, split, config.model.detections.limit)
    local: dict[int, Prediction | str] = {}
    for index in range(world.rank, len(split.examples), world.size):
        with world.doing("predicting"):
            try:
                local[index] = predict_with(
                    runner, np.asarray(load_picture(split.examples[index])), state
                )
            except DataError as error:
                local[index] = str(error)
    found = gather_predictions(split, local, config.data.max_unreadable, world)
    return val_record(state, *found, extras, world)
