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
    """Writes a model with two signatures: for one image's pixels, and for JPEGs or PNGs."""
    from_pixels = serving_function(model, state)
    outputs = from_pixels.get_concrete_function().structured_outputs
    specs_of_one = {name: tf.TensorSpec(output.shape[1:]) for name, output in outputs.items()}

    def serve_one(encoded: tf.Tensor) -> Outputs:
        return {name: value[0] for name, value in from_pixels(decode(encoded)[None]).items()}

    from_bytes = tf.function(
        lambda input_tensor: tf.map_fn(serve_one, input_tensor, fn_output_signature=specs_of_one),
        input_signature=[tf.TensorSpec([None], tf.string, "input_tensor")],
        autograph=False,
    )
    default = from_bytes if encoded_by_default else from_pixels
    module = tf.Module()
    module.weights = list(model.variables.values())
    module.__call__ = default
    signatures = {"serving_default": default, "image": from_pixels, "encoded_image": from_bytes}
    # Custom gradients are not needed, and some ops have none.
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(path), signatures, options)


def add_metadata(path: Path, metadata: Metadata) -> None:
    (path / _METADATA).parent.mkdir(exist_ok=True)
    (path / _METADATA).write_text(json.dumps(metadata, indent=1))


def read_metadata(path: Path) -> Metadata:
    file = path / _METADATA
    return json.loads(file.read_bytes()) if file.exists() else {}


def open_runner(path: Path, _: State) -> Runner:
    loaded = tf.saved_model.load(str(path))
    return lambda pixels: loaded.signatures["image"](input_tensor=pixels[None])
