"""Models of one layer, to be quick. Each subclass of `Sound` breaks the contract in one way."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import tensorflow as tf

from hvd_detect.extend import Conv, Model, ModelSpec, MovingNormaliser, select_detections


@dataclass(frozen=True)
class Options:
    weight: float = 1
    sides: tuple[int, ...] = (8, 16)
    window: tuple[float, float, int] = (1, 2, 3)
    overlap: Literal["IoU", "GIoU", 3] = "GIoU"
    names: tuple[str, ...] = ()


class Sound(Model):
    """Of its three terms, two have a normaliser each."""

    def __init__(self, scope, config, classes):
        super().__init__(scope, config, classes)
        self.conv = Conv(scope.child("head"), (3, classes), 1)
        self.objects, self.fives = (MovingNormaliser(scope, x) for x in ("objects", "fives"))

    def logits(self, images):
        return tf.reduce_mean(self.conv(tf.cast(images, tf.float32) / 255), [1, 2])

    def losses(self, batch, context):
        errors = tf.reduce_sum(tf.square(self.logits(batch.images)), 1)
        counts = tf.reduce_sum(tf.cast(batch.is_object, tf.float32), 1)
        return {
            "plain": self.options.weight * errors,
            "by_five": errors / self.fives(0 * counts + 5, context),
            "odd": self.odd(errors, counts, context),
        }

    def odd(self, errors, counts, context):
        return errors * context.uniform(1, purpose=100)[:, 0] / self.objects(counts, context)

    def predict(self, images, sizes):
        scores = tf.sigmoid(self.logits(images))[:, None]
        boxes = tf.tile([[[[0.0, 0.0, 20.0, 20.0]]]], [images.shape[0], 1, 1, 1])
        return select_detections(boxes, scores, sizes, self.config.detections)


class BatchCount(Sound):
    def odd(self, errors, counts, context):
        return errors / (1 + tf.reduce_sum(counts))


class BatchMean(Sound):
    def odd(self, errors, counts, context):
        return tf.reduce_mean(errors)


class Random(Sound):
    def odd(self, errors, counts, context):
        return errors * tf.random.uniform(errors.shape)


class StatelessRandom(Sound):
    def odd(self, errors, counts, context):
        return errors * tf.random.stateless_uniform([], [1, 2])


class ZeroCount(Sound):
    def odd(self, errors, counts, context):
        return errors / counts


class NumPy(Sound):
    def odd(self, errors, counts, context):
        return errors * tf.reshape(tf.numpy_function(np.sqrt, [counts], tf.float32), counts.shape)


class OwnVariable(Sound):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.factor = tf.Variable(1.0, name="factor")

    def odd(self, errors, counts, context):
        return errors * self.factor


class OwnState(Sound):
    def odd(self, errors, counts, context):
        self.variables["objects"].assign(tf.reduce_mean(counts))
        return errors


class NoCast(Sound):
    def odd(self, errors, counts, context):
        return errors * tf.zeros([], self.precision)


class NosyPrediction(Sound):
    def predict(self, images, sizes):
        found = super().predict(images, sizes)
        return found._replace(
            scores=found.scores * tf.sigmoid(tf.math.reduce_std(found.scores, 0) * 99)
        )


SOUND = ModelSpec("Sound", Sound, options=Options)
