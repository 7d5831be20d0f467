"""Writes a config's forward and backward pass as StableHLO, for run_step.py.

    python -m benchmarks.gpu.export_step CONFIG HEIGHT WIDTH IMAGES PRECISION FOLDER [key=value ...]

FOLDER gets the program as step.mlir.xz. It also gets answers.npz: the program's inputs, and a
sample of what TensorFlow computes from them on the CPU. Both come to about a megabyte.
With --stages it gets the stages of several ranks in place of the answers, for compile_for_h100.py.
"""

import argparse
import lzma
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from hvd_detect.config.loading import make_config, parse_overrides, read_settings
from hvd_detect.quiet_tensorflow import tensorflow

tf = tensorflow()

# ruff: noqa: E402
from hvd_detect.data.batch import Batch
from hvd_detect.models.model import Model, build_model
from hvd_detect.models.registry import resolve_model
from hvd_detect.training.buckets import Buckets
from hvd_detect.training.stages import Staged

CLASSES, SLOTS, OBJECTS = 80, 104, 7  # as in COCO
LARGEST_STORED = 4096  # values
SAMPLE_EVERY = 101  # as in run_step.py


def random_batch(images: int, height: int, width: int, with_masks: bool) -> Batch:
    random = np.random.default_rng(0)
    corners = random.uniform(0, 0.5, (images, SLOTS, 2))
    fractions = np.concatenate([corners, corners + random.uniform(0.1, 0.5, corners.shape)], -1)
    boxes = tf.constant(fractions * [width, height, width, height], tf.float32)
    return Batch(
        images=tf.constant(random.integers(0, 255, (images, height, width, 3), np.uint8)),
        sizes=tf.constant([[height, width]] * images),
        seeds=tf.range(images, dtype=tf.int64),
        boxes=boxes,
        labels=tf.constant(random.integers(0, CLASSES, (images, SLOTS), np.int32)),
        is_object=tf.tile([tf.range(SLOTS) < OBJECTS], [images, 1]),
        is_ignored=tf.zeros([images, SLOTS], tf.bool),
        masks=tf.ones([images, SLOTS, 64, 64], tf.uint8) if with_masks else None,
        mask_boxes=boxes if with_masks else None,
    )


def write_program(compiled: Any, inputs: Iterable[tf.Tensor], path: Path) -> None:
    program = compiled.experimental_get_compiler_ir(*inputs)(stage="stablehlo")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(lzma.compress(program.encode(), preset=1))


def export(model: Model, batch: Batch, folder: Path, in_stages: bool) -> None:
    trainable = [each for each in model.variables.values() if each.trainable]
    fields = {name: value for name, value in batch._asdict().items() if value is not None}

    def step(*values: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            terms = model.training_pass(Batch(**dict(zip(fields, values, strict=True)))).terms
            loss = tf.reduce_sum(tf.add_n(list(terms.values())))
        gradients = tape.gradient(loss, trainable, unconnected_gradients="zero")
        return [loss, *map(tf.convert_to_tensor, gradients)]

    compiled = tf.function(step, jit_compile=True, autograph=False)
    write_program(compiled, fields.values(), folder / "step.mlir.xz")
    if in_stages:
        buckets = Buckets(model.store, ranks=2, precision="float32")

        def packed(*values: tf.Tensor) -> list[Any]:
            loss, *gradients = step(*values)
            first, *others = (each.values for each in buckets.pack(gradients))
            return [[loss, first], *others]

        for number, stage in enumerate(Staged(packed, *fields.values()).stages):
            zeros = [tf.zeros(x.shape, x.dtype) for x in stage.takes]
            write_program(stage.run, zeros, folder / f"stage_{number}.mlir.xz")
        return

    # The program takes the batch, and then what the function captured.
    variables = {id(each.handle): each for each in model.variables.values()}
    captured = compiled.get_concrete_function(*fields.values()).captured_inputs
    arrays = {}
    for number, each in enumerate([*fields.values(), *(variables.get(id(x), x) for x in captured)]):
        if isinstance(each, tf.Variable) and each.shape.num_elements() > LARGEST_STORED:
            # A large kernel is drawn anew from its number, so that only its deviation is stored.
            deviation, random = each.numpy().std(), np.random.default_rng(number)
            each.assign(deviation * random.standard_normal(each.shape, np.float32))
            arrays |= {f"deviation_{number}": deviation, f"in_{number}": np.array(each.shape)}
        else:
            arrays[f"in_{number}"] = each.numpy()
    for number, each in enumerate(step(*fields.values())):
        arrays[f"out_{number}"] = np.ravel(each)[::SAMPLE_EVERY]
    np.savez_compressed(folder / "answers.npz", **arrays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    for name in ("height", "width", "images"):
        parser.add_argument(name, type=int)
    parser.add_argument("precision", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--stages", action="store_true")
    arguments = parser.parse_intermixed_args()
    # As in training: float32 is not to be multiplied with ten bits of mantissa.
    tf.config.experimental.enable_tensor_float_32_execution(arguments.precision != "float32")
    config = make_config(read_settings(arguments.config) | parse_overrides(arguments.overrides))
    model = build_model(resolve_model(config.model), CLASSES, arguments.precision)
    shape = arguments.images, arguments.height, arguments.width
    batch = random_batch(*shape, model.spec.targets == "masks")
    export(model, batch, arguments.folder, arguments.stages)


if __name__ == "__main__":
    main()
