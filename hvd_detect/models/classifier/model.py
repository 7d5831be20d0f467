"""An image classifier. Its data and its answers are objects that cover the whole image."""

import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.data.batch import Batch
from hvd_detect.models.backbones.backbone import TOP_LEVEL
from hvd_detect.models.classifier.config import ClassifierConfig
from hvd_detect.models.detections import Detections
from hvd_detect.models.losses import custom_loss, softmax_loss
from hvd_detect.models.model import ClassAxis, Model
from hvd_detect.nn.context import ForwardContext
from hvd_detect.nn.layers import Dense
from hvd_detect.nn.quantisation import Quantiser
from hvd_detect.nn.scope import Scope, normal

# The number that tells these random draws from the others of an image's seed.
_DROPOUT_DRAW = 7


class Classifier(Model):
    class_layers = ("head/classes/",)

    def __init__(self, scope: Scope, config: ModelConfig, classes: int) -> None:
        super().__init__(scope, config, classes)
        head = scope.child("head")
        units = self.backbone.channels[TOP_LEVEL], classes
        self._quantiser = Quantiser(head.child("pool"))
        self._logits = Dense(head.child("classes"), units, normal(0.01))

    def class_axis(self, name: str) -> ClassAxis:
        return ClassAxis(softmax=True)

    def predict(self, images: tf.Tensor, sizes: tf.Tensor) -> Detections:
        limit = min(self.classes, self.config.detections.limit)
        scores, labels = tf.math.top_k(self.probabilities(images), limit)
        # Each box is [0, 0, width, height].
        whole_image = tf.cast(tf.concat([0 * sizes, sizes[:, ::-1]], 1), tf.float32)
        boxes = tf.tile(whole_image[:, None], [1, limit, 1])
        return Detections(boxes, scores, labels)

    def probabilities(self, images: tf.Tensor) -> tf.Tensor:
        logits = self._logits(self._features(images))
        return tf.nn.softmax(tf.cast(logits, tf.float32))

    def losses(self, batch: Batch, context: ForwardContext) -> dict[str, tf.Tensor]:
        config: ClassifierConfig = self.config.classifier
        x = self._features(batch.images)
        if config.dropout:
            draws = context.uniform(x.shape[1], _DROPOUT_DRAW)
            x *= tf.cast(draws >= config.dropout, x.dtype) / (1 - config.dropout)
        targets = tf.one_hot(batch.labels[:, 0], self.classes)
        targets += config.label_smoothing * (1 / self.classes - targets)
        logits = tf.cast(self._logits(x), tf.float32)
        if config.class_loss != "softmax":
            return {"class": custom_loss(config.class_loss, "class_loss", logits, targets)}
        return {"class": softmax_loss(logits, targets)}

    def _features(self, images: tf.Tensor) -> tf.Tensor:
        """The mean of the backbone's last map: [images, channels]."""
        maps = self.backbone(images)
        return self._quantiser(tf.reduce_mean(maps[TOP_LEVEL], [1, 2]))
