"""TensorFlow's SavedModel."""

import json
from pathlib import Path

import tensorflow as tf

from hvd_detect.data.loading.fetching import decode
from hvd_detect.models.model import Model
from hvd_detect.runs.checkpoints import State
from hvd_detect.serving.metadata import Metadata
from hvd_detect.serving.signature import Outputs, Runner, serving_function

_METADATA = "assets.extra/metadata.json"


def write(model: Model, state: State, path: Path, encoded_by_default: bool = False) -> None:
    serve = serving_function(model, state)
    from_pixels = serve.get_concrete_function()
    row = {name: tf.TensorSpec(x.shape[1:]) for name, x in from_pixels.structured_outputs.items()}

    def one(encoded: tf.Tensor) -> Outputs:
        return {name: value[0] for name, value in serve(decode(encoded)[None]).items()}

    from_bytes = tf.function(
        lambda input_tensor: tf.map_fn(one, input_tensor, fn_output_signature=row),
        input_signature=[tf.TensorSpec([None], tf.string, "input_tensor")],
        autograph=False,
    )
    module, default = tf.Module(), from_bytes if encoded_by_default else serve
    module.weights, module.__call__ = list(model.variables.values()), default
    signatures = {"serving_default": default, "image": serve, "encoded_image": from_bytes}
    # These gradients are not needed, and some ops have none.
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(path), signatures, options)


def add_metadata(path: Path, metadata: Metadata) -> None:
    (path / _METADATA).parent.mkdir(exist_ok=True)
    (path / _METADATA).write_text(json.dumps(metadata, indent=1))


def read_metadata(path: Path) -> Metadata:
    return json.loads((path / _METADATA).read_bytes()) if (path / _METADATA).exists() else {}


def open_runner(path: Path, _: State) -> Runner:
    loaded = tf.saved_model.load(str(path))
    return lambda pixels: loaded.signatures["image"](input_tensor=pixels[None])
