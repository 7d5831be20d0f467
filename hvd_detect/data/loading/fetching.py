"""Reads the bytes and annotations of each batch into arrays, for tf.data to take over."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from PIL import Image

from hvd_detect.data.example import Example
from hvd_detect.data.images import UPRIGHT, as_png, encoded_image
from hvd_detect.data.loading.canvas import Size
from hvd_detect.data.outlines import box_bitmap
from hvd_detect.data.problems import DataError

_BLANK = as_png(Image.new("L", (8, 8)))
_JPEG = b"\xff\xd8"
MOST_HALVINGS = 3


class LoadRequest(NamedTuple):
    """One image to load. Those of a batch agree in canvas and slots."""

    example: Example
    frame: Sequence[int]
    canvas: Size
    slots: int
    seed: int = 0
    position: int = 0  # in the stream
    is_needed: bool = True  # or else a blank image will do


class Fetcher:
    def __init__(
        self,
        requests: Callable[[int], Sequence[LoadRequest]],
        count: int,
        side: int,
        threads: int,
        zoom: float,
        keypoints: int = 0,
    ) -> None:
        """`side` is the side of a mask, and `zoom` the most that augmentation enlarges an image."""
        self._requests, self._first, self._count, self._side = requests, 0, count, side
        self._threads, self._zoom, self._keypoints = threads, zoom, keypoints
        self._undecodable: set[str] = set()
        self.faults: dict[int, dict[int, str]] = {}
        self.bugs: list[Exception] = []
        self.signature = {
            "encoded": tf.TensorSpec([None], tf.string),
            # The EXIF orientation, the frame, the canvas, the seed, the halvings, the position.
            "numbers": tf.TensorSpec([None, 8], tf.int64),
            "boxes": tf.TensorSpec([None, None, 4], tf.float32),
            # The label, whether it is ignored, and whether it has a mask.
            "marks": tf.TensorSpec([None, None, 3], tf.int32),
            "masks": tf.TensorSpec([None, None, side, side], tf.uint8),
        }
        if keypoints:
            self.signature["keypoints"] = tf.TensorSpec([None, None, keypoints, 3], tf.float32)

    def fetch_all(self) -> Iterator[dict[str, Any]]:
        try:
            with ThreadPoolExecutor(self._threads) as pool:
                for number in range(self._first, self._count):
                    yield self._fetch_batch(number, pool)
        except Exception as error:
            # tf.data would log it, and pass on only its text.
            self.bugs.append(error)

    def restart_without_undecodable(self, number: int) -> bool:
        """Starts again at batch `number`. Returns whether it holds an undecodable image."""
        known, self._first = len(self._undecodable), number
        for request in (each for each in self._requests(number) if each.is_needed):
            try:
                decode(encoded_image(request.example)[0])
            except (tf.errors.InvalidArgumentError, DataError):
                self._undecodable.add(request.example.name)
        return len(self._undecodable) > known

    def _fetch_batch(self, number: int, pool: ThreadPoolExecutor) -> dict[str, Any]:
        requests, faults = self._requests(number), {}
        shape = len(requests), requests[0].slots
        item = {
            "encoded": np.full(len(requests), _BLANK, object),
            "numbers": np.array(
                [(UPRIGHT, *x.frame, *x.canvas, x.seed, 0, x.position) for x in requests], np.int64
            ),
            "boxes": np.zeros((*shape, 4), np.float32),
            "marks": np.zeros((*shape, 3), np.int32),
            "masks": np.zeros((*shape, self._side, self._side), np.uint8),
        }
        if self._keypoints:
            item["keypoints"] = np.zeros((*shape, self._keypoints, 3), np.float32)

        def fetch(first: int) -> None:
            for row in range(first, len(requests), self._threads):
                try:
                    self._fill(item, row, requests[row])
                except DataError as error:
                    faults[row] = str(error)

        # Handing a row to a thread costs as much as reading it from a local disk.
        others = pool.map(fetch, range(1, min(self._threads, len(requests))))
        fetch(0)
        list(others)
        self.faults[number] = dict(sorted(faults.items()))
        return item

    def _fill(self, item: dict[str, np.ndarray], row: int, request: LoadRequest) -> None:
        example = request.example
        if not request.is_needed:
            return
        if self._undecodable and example.name in self._undecodable:
            fix = "Replace it, or remove its annotations."
            raise DataError(*example.place, f"is damaged or cut short. {fix}")
        count, ignored = min(len(example.labels), item["boxes"].shape[1]), example.ignored
        outlines = example.outlines()[:count] if self._side > 1 else []
        item["encoded"][row], item["numbers"][row, 0] = encoded_image(example)
        halvings = _halvings(request, self._zoom) if item["encoded"][row].startswith(_JPEG) else 0
        item["numbers"][row, 6] = halvings
        item["boxes"][row, :count] = example.boxes[:count] / 2**halvings
        if self._keypoints:
            item["keypoints"][row, :count] = example.keypoints[:count]
            item["keypoints"][row, :, :, :2] /= 2**halvings
        marks = item["marks"][row]
        marks[:count, 0], marks[:count, 1] = example.labels[:count], ignored[:count]
        for slot, (outline, box) in enumerate(zip(outlines, example.whole.boxes, strict=False)):
            if outline and not ignored[slot]:
                item["masks"][row, slot], marks[slot, 2] = box_bitmap(outline, box), 1


def _halvings(request: LoadRequest, zoom: float) -> int:
    """How often a JPEG may be halved as it is decoded, which is much faster."""
    (height, width), frame = request.example.size, request.frame
    spare = min(height / frame[0], width / frame[1]) / zoom
    fits = (
        n for n in range(MOST_HALVINGS, 0, -1) if 2**n <= spare and (height | width) % 2**n == 0
    )
    return next(fits, 0)


def decode(encoded: tf.Tensor | bytes, halvings: int = 0) -> tf.Tensor:
    # This op reads PNG too. Its default DCT is the fast one, which is off by several levels.
    return tf.io.decode_jpeg(encoded, channels=3, ratio=2**halvings, dct_method="INTEGER_ACCURATE")
