"""Writes a config's forward and backward pass as StableHLO, for run_step.py.

    python -m benchmarks.gpu.export_step CONFIG HEIGHT WIDTH IMAGES PRECISION FOLDER [key=value ...]

FOLDER gets the program as step.mlir.xz, and its inputs as inputs.npz. Both are small, since large
inputs are drawn from a seed. With --answers it also gets a sample of what TensorFlow computes in
float32 on the CPU. With --stages it gets the stages of several ranks, for compile_for_h100.py.
"""

import argparse
import lzma
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hvd_detect.config.loading import make_config, parse_overrides, read_settings
from hvd_detect.system.quiet_tensorflow import tensorflow

tf = tensorflow()

# ruff: noqa: E402
from hvd_detect.data.batch import Batch
from hvd_detect.models.model import Model, build_model
from hvd_detect.models.registry import resolve_model
from hvd_detect.training.step.buckets import Buckets
from hvd_detect.training.step.stages import Staged

CLASSES, SLOTS, OBJECTS = 80, 104, 7  # as in COCO
LARGEST_STORED = 4096  # values
SAMPLE_EVERY = 101  # as in run_step.py


def random_batch(model: Model, images: int, height: int, width: int) -> list[tf.Tensor]:
    """The fields that this model's `Batch` has."""
    random = np.random.default_rng(0)
    pixels = random.integers(0, 255, (images, height, width, 3), np.uint8)  # as in run_step.py
    corners = random.uniform(0, 0.5, (images, SLOTS, 2))
    fractions = np.concatenate([corners, corners + random.uniform(0.1, 0.5, corners.shape)], -1)
    boxes = (fractions * [width, height, width, height]).astype(np.float32)
    batch = Batch(
        images=pixels,
        sizes=np.full((images, 2), [height, width], np.int32),
        seeds=np.arange(images, dtype=np.int64),
        boxes=boxes,
        labels=random.integers(0, CLASSES, (images, SLOTS), np.int32),
        is_object=np.tile(np.arange(SLOTS) < OBJECTS, [images, 1]),
        is_ignored=np.zeros([images, SLOTS], bool),
    )
    if model.spec.targets == "masks":
        batch = batch._replace(masks=np.ones([images, SLOTS, 64, 64], np.uint8), mask_boxes=boxes)
    if model.spec.targets == "keypoints":
        along = random.uniform(size=(images, SLOTS, len(model.config.keypoints.names), 2))
        points = boxes[:, :, None, :2] * (1 - along) + boxes[:, :, None, 2:] * along
        marked = np.ones_like(points[..., :1])
        batch = batch._replace(keypoints=np.concatenate([points, marked], -1, dtype=np.float32))
    return [tf.constant(field) for field in batch if field is not None]


def vary_norms(model: Model) -> None:
    """A frozen norm is compiled in, and XLA would leave out a new one's zeros and ones."""
    random = np.random.default_rng(0)
    for each in model.variables.values():
        if not each.trainable and each.shape.rank == 1:
            each.assign_add(random.uniform(0, 0.02, each.shape))


def one_pass(model: Model, *fields: tf.Tensor) -> list[tf.Tensor]:
    """The loss, the moving variables' updates, and the gradients."""
    with tf.GradientTape() as tape:
        terms, updates = model.training_pass(Batch.of_present(*fields), fixes_norms=True)
        loss = tf.reduce_sum(tf.add_n(list(terms.values())))
    trainable = [each for each in model.variables.values() if each.trainable]
    gradients = tape.gradient(loss, trainable, unconnected_gradients="zero")
    return [loss, tf.reduce_mean(updates, 0), *map(tf.convert_to_tensor, gradients)]


def write_program(compiled: Any, inputs: Iterable[tf.Tensor], path: Path) -> None:
    program = compiled.experimental_get_compiler_ir(*inputs)(stage="stablehlo")
    path.write_bytes(lzma.compress(program.encode(), preset=1))


def write_stages(model: Model, fields: list[tf.Tensor], folder: Path) -> None:
    buckets = Buckets(model.store, ranks=2, precision="float32")

    def packed(*values: tf.Tensor) -> list[Any]:
        loss, updates, *gradients = one_pass(model, *values)
        first, *others = (each.values for each in buckets.pack(gradients))
        return [[loss, updates, first], *others]

    for number, stage in enumerate(Staged(packed, *fields).stages):
        zeros = [tf.zeros(x.shape, x.dtype) for x in stage.takes]
        write_program(stage.run, zeros, folder / f"stage_{number}.mlir.xz")


def write_inputs(compiled: Any, model: Model, fields: list[tf.Tensor], path: Path) -> None:
    """The program takes the batch, and then what the function captured.

    Each large kernel is drawn anew from its number here, so that only its deviation is stored.
    """
    variables = {id(each.handle): each for each in model.variables.values()}
    captured = compiled.get_concrete_function(*fields).captured_inputs
    inputs = [*fields, *(variables.get(id(each), each) for each in captured)]
    arrays = {"in_0": np.array(inputs[0].shape)}
    for number, each in enumerate(inputs[1:], 1):
        if isinstance(each, tf.Variable) and each.shape.num_elements() > LARGEST_STORED:
            deviation, random = each.numpy().std(), np.random.default_rng(number)
            each.assign(deviation * random.standard_normal(each.shape, np.float32))
            arrays |= {f"deviation_{number}": deviation, f"in_{number}": np.array(each.shape)}
        else:
            arrays[f"in_{number}"] = each.numpy()
    np.savez_compressed(path, **arrays)


def write_answers(outputs: list[tf.Tensor], path: Path) -> None:
    loss, _, *gradients = outputs
    sample = np.concatenate([np.ravel(each)[::SAMPLE_EVERY] for each in gradients])
    np.savez_compressed(path, loss=loss, gradients=sample)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    for name in ("height", "width", "images"):
        parser.add_argument(name, type=int)
    parser.add_argument("precision", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--answers", action="store_true")
    parser.add_argument("--stages", action="store_true")
    arguments = parser.parse_intermixed_args()
    # As in training: float32 is not to be multiplied with ten bits of mantissa.
    tf.config.experimental.enable_tensor_float_32_execution(arguments.precision != "float32")
    config = make_config(read_settings(arguments.config) | parse_overrides(arguments.overrides))
    model = build_model(resolve_model(config.model), CLASSES, arguments.precision)
    vary_norms(model)
    fields = random_batch(model, arguments.images, arguments.height, arguments.width)

    folder = arguments.folder
    folder.mkdir(parents=True, exist_ok=True)
    compiled = tf.function(partial(one_pass, model), jit_compile=True, autograph=False)
    write_program(compiled, fields, folder / "step.mlir.xz")
    write_inputs(compiled, model, fields, folder / "inputs.npz")
    if arguments.stages:
        write_stages(model, fields, folder)
    if arguments.answers:
        exact = build_model(model.config, CLASSES, variables=model.variables)
        write_answers(one_pass(exact, *fields), folder / "answers.npz")


if __name__ == "__main__":
    main()
