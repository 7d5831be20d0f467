"""Turns lists of examples into batches. Python fetches bytes; tf.data does the rest."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hvd_detect.config.schema import AugmentConfig, DataConfig
from hvd_detect.data.batch import Batch
from hvd_detect.data.images import UPRIGHT
from hvd_detect.data.loading.fetching import MOST_HALVINGS, Fetcher, LoadRequest, decode
from hvd_detect.data.outlines import BITMAP_SIZE
from hvd_detect.data.transforms.augment import augment, largest_zoom
from hvd_detect.data.transforms.chain import Transforms
from hvd_detect.data.transforms.sample import LEAST_VISIBLE
from hvd_detect.data.transforms.tensor_sample import TensorSample
from hvd_detect.geometry import boxes as box_ops

# Those of a `Batch`, by name.
_Fields = dict[str, tf.Tensor]


class Loaded(NamedTuple):
    batch: Batch
    # By row: why an image could not be read. A blank one without objects stands in for it.
    faults: dict[int, str]


def unaugmented(config: DataConfig) -> DataConfig:
    return replace(config, augment=AugmentConfig(flip=0.0))


def load_batches(
    requests: Callable[[int], Sequence[LoadRequest]],
    count: int,
    config: DataConfig,
    masks: bool,
    threads: int,
    transforms: Transforms | None = None,
    on_host: bool = False,
    mirrored: Sequence[int] | None = None,
) -> Iterator[Loaded]:
    """A batch for each of `requests(0)` to `requests(count - 1)`, which are all of one length.

    Where the `transforms` take several examples, so many consecutive requests make a row.
    Unless `on_host`, the batches come on the GPU, if there is one. They have keypoints if
    `mirrored` says what each becomes in a flip.
    """
    if not count:
        return
    side, done = BITMAP_SIZE if masks else 1, 0
    fetcher = Fetcher(requests, count, side, threads, largest_zoom(config), len(mirrored or ()))
    plain, examples = (
        tf.autograph.experimental.do_not_convert,
        transforms.examples if transforms else 1,
    )
    options = tf.data.Options()
    options.threading.private_threadpool_size = threads
    options.threading.max_intra_op_parallelism = 1
    # Nothing is left to tune, and closing the iterator waits up to a minute for the tuner to wake.
    options.autotune.enabled = False
    rows = (
        tf.data.Dataset.from_generator(fetcher.fetch_all, output_signature=fetcher.signature)
        .prefetch(1)
        .unbatch()
        .map(
            plain(lambda item: _prepare(item, config, masks, bool(transforms), mirrored)),
            threads,
            deterministic=True,
        )
    )
    if transforms:
        transform = plain(lambda group: _transformed(group, transforms, fetcher.bugs))
        rows = rows.batch(examples).map(transform, threads, deterministic=True)
    size = len(requests(0)) // examples
    dataset = rows.batch(size, drop_remainder=True).prefetch(2).with_options(options)
    for gpu in [] if on_host else tf.config.list_logical_devices("GPU")[:1]:
        dataset = dataset.apply(tf.data.experimental.prefetch_to_device(gpu.name, 1))
    batches = iter(dataset)
    while done < count:
        try:
            fields = next(batches, None)
        except tf.errors.InvalidArgumentError:
            # The error has taken part of a batch with it, so the pipeline starts again from there.
            del batches
            if not fetcher.restart_without_undecodable(done):
                raise
            batches = iter(dataset)
            continue
        if fields is None or fetcher.bugs:
            raise fetcher.bugs[0]
        faults = {row // examples: x for row, x in fetcher.faults.pop(done).items()}
        yield Loaded(Batch(**fields), faults)
        done += 1


def _turned(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    """The upright image. EXIF's 1 to 4 mirror nothing, x, both and y; 5 to 8 also transpose."""
    image = tf.cond(orientation > 4, lambda: tf.transpose(image, [1, 0, 2]), lambda: image)
    kind = (orientation - 1) % 4
    return tf.reverse(image, tf.where([kind >= 2, (kind == 1) | (kind == 2)])[:, 0])


def _prepare(
    item: dict[str, tf.Tensor],
    config: DataConfig,
    masks: bool,
    for_transforms: bool,
    mirrored: Sequence[int] | None,
) -> _Fields:
    """One image's row of a batch."""
    orientation, seed = item["numbers"][0], item["numbers"][5]
    frame, canvas = tf.split(tf.cast(item["numbers"][1:5], tf.int32), 2)
    labels, ignored, has_mask = tf.unstack(item["marks"], axis=1)
    decoders = [partial(decode, item["encoded"], n) for n in range(MOST_HALVINGS + 1)]
    stored = tf.switch_case(tf.cast(item["numbers"][6], tf.int32), decoders)
    image = tf.cond(orientation == UPRIGHT, lambda: stored, lambda: _turned(stored, orientation))
    image.set_shape([None, None, 3])
    scene = TensorSample(image, item["boxes"], item["masks"], item.get("keypoints"))
    scene = augment(scene, frame, seed, config, canvas, mirrored)
    size = tf.shape(scene.image)[:2]
    boxes = box_ops.clip(scene.boxes, size)
    visible = box_ops.area(boxes) > 0
    enough = box_ops.area(boxes) >= LEAST_VISIBLE * box_ops.area(scene.boxes)
    is_object = visible & enough & (ignored == 0)
    (below, right), grey = tf.unstack(canvas - size), config.resize.padding
    row = {
        "images": tf.pad(scene.image, [[0, below], [0, right], [0, 0]], "CONSTANT", grey),
        "sizes": size,
        "seeds": seed,
        "boxes": boxes,
        "labels": labels,
        "is_object": is_object,
        "is_ignored": visible & ~is_object,
    }
    if masks:
        row["masks"] = scene.masks
        row["mask_boxes"] = tf.where(has_mask[:, None] != 0, scene.boxes, 0.0)
    if scene.keypoints is not None:
        places = scene.keypoints[..., :2]
        is_inside = tf.reduce_all((places >= 0) & (places <= tf.cast(size[::-1], tf.float32)), -1)
        row["keypoints"] = scene.keypoints * tf.cast(is_inside, tf.float32)[..., None]
    if for_transforms:
        row |= {"frame": frame, "position": item["numbers"][7]}
    return row


def _transformed(group: _Fields, transforms: Transforms, bugs: list[Exception]) -> _Fields:
    """One row, from the rows of a transform's examples."""
    keys = [key for key in group if key in Batch._fields]

    def run(frames: np.ndarray, positions: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
        try:
            row = transforms(dict(zip(keys, arrays, strict=True)), frames[0], int(positions[0]))
        except Exception as error:
            # tf.data would log it, and pass on only its text. No step will get this stand-in.
            bugs.append(error)
            return [each[0] for each in arrays]
        return [row[key] for key in keys]

    inputs = [group[key] for key in keys]
    outputs = tf.numpy_function(
        run, [group["frame"], group["position"], *inputs], [each.dtype for each in inputs]
    )
    return dict(zip(keys, outputs, strict=True))
