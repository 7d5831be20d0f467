"""Makes a float model into an 8-bit one, with ranges measured on sample images."""

from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from hvd_detect.config.keys import updated
from hvd_detect.config.model_schema import QuantisationConfig
from hvd_detect.data.loading.canvas import serving_canvases
from hvd_detect.models.model import Model, build_model
from hvd_detect.nn.context import ForwardContext
from hvd_detect.runs.checkpoints import State
from hvd_detect.serving.signature import fitted, on_canvas

# It never rounds while it measures, and every image counts alike.
_MEASURING = QuantisationConfig(enabled=True, delay=2**24, momentum=1.0)


def calibrated(model: Model, state: State, images: Iterable[np.ndarray]) -> Model:
    norms = model.spec.norms(model.config)
    frozen = {key: "frozen" for key, kind in norms.items() if kind in ("ghost", "sync")}
    config = updated(model.config, {"quantisation": _MEASURING, **frozen})
    result = build_model(config, model.classes, variables=model.variables)

    @tf.function(autograph=False)
    def measure(images: tf.Tensor) -> None:
        """Moves the ranges as a training step on this image would."""
        with ForwardContext(seeds=tf.zeros([1], tf.int64)).active() as context:
            result.predict(images, tf.constant([list(images.shape[1:3])]))
        result.apply_updates(context.updates(result.store.moving)[0])

    canvas = serving_canvases(state.config.data, state.canvas)[0]
    for pixels in images:
        image = fitted(tf.constant(pixels[None]), state.config.data, canvas)
        measure(on_canvas(image, canvas, state.config.data))
    return result
