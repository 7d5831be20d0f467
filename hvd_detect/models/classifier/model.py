"""An image classifier. Its data and its answers are objects that cover the whole image."""

import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.data.batch import Batch
from hvd_detect.models.backbones.backbone import TOP_LEVEL
from hvd_detect.models.detections import Detections
from hvd_detect.models.losses import custom_loss
from hvd_detect.models.model import ClassAxis, Model
from hvd_detect.nn.context import ForwardContext
from hvd_detect.nn.layers import Dense
from hvd_detect.nn.quantisation import Quantiser
from hvd_detect.nn.scope import Scope, normal

_DROPOUT_DRAW = 7


class Classifier(Model):
    class_layers = ("head/classes/",)

    def __init__(self, scope: Scope, config: ModelConfig, classes: int) -> None:
        super().__init__(scope, config, classes)
        head, units = scope.child("head"), (self.backbone.channels[TOP_LEVEL], classes)
        self._quantiser = Quantiser(head.child("pool"))
        self._logits = Dense(head.child("classes"), units, normal(0.01))

    def class_axis(self, name: str) -> ClassAxis:
        return ClassAxis(softmax=True)

    def predict(self, images: tf.Tensor, sizes: tf.Tensor) -> Detections:
        scores, labels = tf.math.top_k(
            self.probabilities(images), min(self.classes, self.config.detections.limit)
        )
        whole = tf.cast(tf.concat([0 * sizes, sizes[:, ::-1]], 1), tf.float32)
        return Detections(tf.tile(whole[:, None], [1, scores.shape[1], 1]), scores, labels)

    def probabilities(self, images: tf.Tensor) -> tf.Tensor:
        return tf.nn.softmax(tf.cast(self._logits(self._features(images)), tf.float32))

    def losses(self, batch: Batch, context: ForwardContext) -> dict[str, tf.Tensor]:
        config, x = self.config.classifier, self._features(batch.images)
        if config.dropout:
            draws = context.uniform(x.shape[1], _DROPOUT_DRAW)
            x *= tf.cast(draws >= config.dropout, x.dtype) / (1 - config.dropout)
        targets = tf.one_hot(batch.labels[:, 0], self.classes)
        targets += config.label_smoothing * (1 / self.classes - targets)
        logits = tf.cast(self._logits(x), tf.float32)
        if config.class_loss != "softmax":
            return {"class": custom_loss(config.class_loss, "class_loss", logits, targets)}
        return {"class": -tf.reduce_sum(targets * tf.nn.log_softmax(logits), -1)}

    def _features(self, images: tf.Tensor) -> tf.Tensor:
        maps = self.backbone(images)
        return self._quantiser(tf.reduce_mean(maps[TOP_LEVEL], [1, 2]))
