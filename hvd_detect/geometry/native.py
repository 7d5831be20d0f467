"""Lets an export put its format's own op in the place of one that we spell out."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

import tensorflow as tf


class NativeOps(Protocol):
    def survivors(
        self, boxes: tf.Tensor, valid: tf.Tensor, max_iou: float, limit: int
    ) -> tf.Tensor:
        """Which of each image's boxes, best first, survive NMS: [images, boxes], bool."""

    def group_norm(self, x: tf.Tensor, groups: int, epsilon: float) -> tf.Tensor:
        """Without the scale and the bias."""


_current: ContextVar[NativeOps | None] = ContextVar("native_ops", default=None)


def native_ops() -> NativeOps | None:
    return _current.get()


@contextmanager
def using(ops: NativeOps) -> Iterator[None]:
    token = _current.set(ops)
    try:
        yield
    finally:
        _current.reset(token)
