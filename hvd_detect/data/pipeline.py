"""Turns lists of examples into batches. Python fetches bytes; tf.data does the rest."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hvd_detect.config.schema import AugmentConfig
from hvd_detect.data.augment import Scene, augment
from hvd_detect.data.batch import Batch
from hvd_detect.data.canvas import Size
from hvd_detect.data.example import Example
from hvd_detect.data.images import encoded_image
from hvd_detect.data.outlines import BITMAP_SIZE, box_bitmap
from hvd_detect.errors import InputError
from hvd_detect.geometry import boxes as box_ops

NO_AUGMENTATION = AugmentConfig(flip=0.0)

_PADDING_GREY = 114
# An object of which a crop leaves less than this is neither object nor background.
_LEAST_VISIBLE = 0.25


class Order(NamedTuple):
    """One image to load. Those of a batch agree in canvas and slots."""

    example: Example
    frame: Sequence[int]
    canvas: Size
    slots: int
    seed: int = 0


def load_batches(
    orders: Callable[[], Iterable[Sequence[Order]]],
    batch_size: int,
    augmentation: AugmentConfig,
    masks: bool,
    threads: int,
) -> Iterator[Batch]:
    """One batch for each list of `batch_size` orders."""
    side = BITMAP_SIZE if masks else 1
    failures: list[Exception] = []

    def fetch_all() -> Iterator[dict[str, Any]]:
        try:
            yield from (_fetch(order, side) for batch in orders() for order in batch)
        except Exception as error:
            # tf.data would log it, and pass on only its text.
            failures.append(error)

    signature = {
        "encoded": tf.TensorSpec([], tf.string),
        "frame": tf.TensorSpec([2], tf.int32),
        "canvas": tf.TensorSpec([2], tf.int32),
        "seed": tf.TensorSpec([], tf.int64),
        "boxes": tf.TensorSpec([None, 4], tf.float32),
        "labels": tf.TensorSpec([None], tf.int32),
        "ignored": tf.TensorSpec([None], tf.bool),
        "has_mask": tf.TensorSpec([None], tf.bool),
        "masks": tf.TensorSpec([None, side, side], tf.uint8),
    }
    prepare = tf.autograph.experimental.do_not_convert(lambda item: _prepare(item, augmentation))
    options = tf.data.Options()
    options.threading.private_threadpool_size = threads
    options.threading.max_intra_op_parallelism = 1
    dataset = (
        tf.data.Dataset.from_generator(fetch_all, output_signature=signature)
        .map(prepare, num_parallel_calls=threads, deterministic=True)
        .batch(batch_size, drop_remainder=True)
        .prefetch(2)
        .with_options(options)
    )
    batches = iter(dataset)
    for batch_orders in orders():
        try:
            batch = next(batches, None)
        except tf.errors.InvalidArgumentError:
            _name_undecodable(batch_orders)
            raise
        if batch is None:
            raise failures[0]
        yield batch


def _fetch(order: Order, side: int) -> dict[str, Any]:
    example, slots = order.example, order.slots
    masks = np.zeros((slots, side, side), np.uint8)
    has_mask = np.zeros(slots, bool)
    for slot in np.flatnonzero(~example.ignored[:slots]) if side > 1 else ():
        if outline := example.outlines[slot]:
            masks[slot], has_mask[slot] = box_bitmap(outline, example.boxes[slot]), True

    def padded(values: np.ndarray) -> np.ndarray:
        result = np.zeros((slots, *values.shape[1:]), values.dtype)
        result[: len(values)] = values[:slots]
        return result

    return {
        "encoded": encoded_image(example),
        "frame": order.frame,
        "canvas": order.canvas,
        "seed": order.seed,
        "boxes": padded(example.boxes),
        "labels": padded(example.labels),
        "ignored": padded(example.ignored),
        "has_mask": has_mask,
        "masks": masks,
    }


def _decode(encoded: tf.Tensor | bytes) -> tf.Tensor:
    # This op reads PNG too. Its default DCT is the fast one, which is off by several levels.
    return tf.io.decode_jpeg(encoded, channels=3, dct_method="INTEGER_ACCURATE")


def _prepare(item: dict[str, tf.Tensor], augmentation: AugmentConfig) -> Batch:
    """One image's row of a batch."""
    scene = Scene(_decode(item["encoded"]), item["boxes"], item["masks"])
    scene = augment(scene, item["frame"], item["seed"], augmentation)
    size = tf.shape(scene.image)[:2]
    boxes = box_ops.clip(scene.boxes, size)
    visible = box_ops.area(boxes) > 0
    enough = box_ops.area(boxes) >= _LEAST_VISIBLE * box_ops.area(scene.boxes)
    is_object = visible & enough & ~item["ignored"]
    below, right = tf.unstack(item["canvas"] - size)
    return Batch(
        images=tf.pad(scene.image, [[0, below], [0, right], [0, 0]], "CONSTANT", _PADDING_GREY),
        sizes=size,
        seeds=item["seed"],
        boxes=boxes,
        labels=item["labels"],
        is_object=is_object,
        is_ignored=visible & ~is_object,
        masks=scene.masks,
        mask_boxes=tf.where(item["has_mask"][:, None], scene.boxes, 0.0),
    )


def _name_undecodable(orders: Sequence[Order]) -> None:
    for order in orders:
        try:
            _decode(encoded_image(order.example))
        except tf.errors.InvalidArgumentError as error:
            raise InputError(
                f"{order.example.name} is damaged or cut short. "
                "Replace it, or remove its annotations."
            ) from error
