"""D-FINE (Peng et al., 2025): the best cells become queries, whose edges each layer refines.

Its boxes are fractions of the canvas.
"""

import numpy as np
import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.data.batch import Batch
from hvd_detect.geometry.shapes import reshaped
from hvd_detect.models.detections import Detections, best_detections
from hvd_detect.models.detr.config import DFineConfig
from hvd_detect.models.detr.denoising import Denoising, disturb
from hvd_detect.models.detr.dfine_losses import (
    Outputs,
    denoising_terms,
    match_outputs,
    matched_terms,
)
from hvd_detect.models.detr.edges import EdgeBins
from hvd_detect.models.detr.set_loss import GroundTruth, in_pixels
from hvd_detect.models.losses import FIRST_CLASS_BIAS, count
from hvd_detect.models.model import Model
from hvd_detect.models.necks.hybrid import HybridEncoder
from hvd_detect.nn.attention import LINEAR, Mlp, TransformerLayer, attention_mask
from hvd_detect.nn.context import ForwardContext
from hvd_detect.nn.deformable import DeformableAttention, Memory
from hvd_detect.nn.layers import Dense
from hvd_detect.nn.normaliser import MovingNormaliser
from hvd_detect.nn.norms import LayerNorm
from hvd_detect.nn.scope import ZEROS, Scope, by_fan_in, normal

# An anchor's side on the finest map, as a fraction of the canvas.
_ANCHOR_SIDE = 0.05
# The fraction of the canvas, along its edges, in which no anchor may lie.
_BORDER = 0.01
# The logit of a fraction that is as good as 1.
_CERTAIN = 1e4
# A box's quality is judged from this many of each edge's likeliest bins, by an MLP of this width.
_PEAKS = 4
_QUALITY_WIDTH = 64
# The bound on the values of a query's position embedding.
_LARGEST_POSITION = 10.0


class DFine(Model):
    def __init__(self, scope: Scope, config: ModelConfig, classes: int) -> None:
        super().__init__(scope, config, classes)
        dfine: DFineConfig = config.dfine
        self._dfine = dfine
        width = dfine.width
        self._neck = HybridEncoder(scope.child("neck"), self.backbone.channels, config)
        selection = scope.child("selection")
        decoder = scope.child("decoder")
        self._cell_dense = Dense(selection.child("dense"), (width, width), LINEAR)
        self._cell_norm = LayerNorm(selection.child("norm"), width)
        self._cell_logits = _class_layer(selection, width, classes)
        box_widths = width, width, width, 4
        self._cell_boxes = Mlp(selection.child("boxes"), box_widths, last=ZEROS)
        self._first_boxes = Mlp(decoder.child("first_boxes"), box_widths, last=ZEROS)
        self._embedding = scope.child("denoising").add("embedding", (width, classes), normal(1))
        self._positions = Mlp(decoder.child("positions"), (4, 2 * width, width))
        points = dfine.points_on(self._neck.count)
        layers = [decoder.child(f"layer{n}") for n in range(dfine.decoder_layers)]
        self._layers = [_DecoderLayer(each, dfine, points, classes) for each in layers]
        self._bins = EdgeBins(dfine.bins, dfine.spread)
        self._objects = MovingNormaliser(decoder.child("objects"), "mean_matches")
        self._united = MovingNormaliser(decoder.child("united"), "mean_matches")
        scorers = [f"{each.prefix}classes/" for each in (selection, *layers)]
        self.class_layers = ("denoising/", *scorers)

    def predict(self, images: tf.Tensor, sizes: tf.Tensor) -> Detections:
        found = self._forward(images, None)
        boxes = in_pixels(found.boxes[-1], _frame(images))
        return best_detections(boxes, tf.sigmoid(found.logits[-1]), sizes, self.config.detections)

    def losses(self, batch: Batch, context: ForwardContext) -> dict[str, tf.Tensor]:
        config = self._dfine
        truth = GroundTruth.of(batch, _frame(batch.images))
        noisy = disturb(truth, self.classes, config.denoising, context)
        denoised, found = self._forward(batch.images, noisy).split(2 * config.denoising)
        slots, united = match_outputs(found, truth, config)
        objects = self._objects(count(truth.is_object), context)
        united_matches = self._united(count(united >= 0), context)
        normalisers = objects, united_matches
        terms = matched_terms(found, slots, united, truth, normalisers, config)
        noise_terms = denoising_terms(denoised, noisy, united, truth, objects, config)
        return terms | {"denoising": tf.add_n(list(noise_terms.values()))}

    def _forward(self, images: tf.Tensor, noisy: Denoising | None) -> Outputs:
        """All outputs. In training, the `noisy` queries go before the ordinary ones."""
        memory = Memory.of(self._neck(self.backbone(images)))
        x, cell_logits, cell_boxes = self._select(memory)
        x = tf.stop_gradient(x)
        boxes = tf.stop_gradient(cell_boxes)
        mask = None
        if noisy is not None:
            mask = attention_mask(noisy.is_seen(x.shape[1]))
            noisy_queries = tf.gather(tf.transpose(self._embedding), noisy.labels)
            x = tf.concat([noisy_queries, x], 1)
            boxes = tf.concat([noisy.boxes, boxes], 1)

        found = Outputs(logits=[cell_logits], boxes=[cell_boxes], edges=[])
        previous_x = 0.0
        edges = 0.0
        for layer in self._layers:
            positions = self._positions(boxes)
            positions = tf.clip_by_value(positions, -_LARGEST_POSITION, _LARGEST_POSITION)
            x = tf.cast(x, self.precision)
            positions = tf.cast(positions, self.precision)
            x = tf.cast(layer(x, positions, boxes, memory, mask), tf.float32)
            logits = layer.logits(x)
            if layer is self._layers[0]:
                # The bins of every layer are steps away from these boxes' edges.
                first_boxes = tf.sigmoid(self._first_boxes(x) + _logit(boxes))
                found.logits.append(logits)
                found.boxes.append(first_boxes)
            edges += layer.edges(x + previous_x)
            found.edges.append(edges)
            found.logits.append(logits + layer.quality(edges))
            refined = self._bins.boxes(edges, tf.stop_gradient(first_boxes))
            found.boxes.append(refined)
            boxes = tf.stop_gradient(refined)
            previous_x = tf.stop_gradient(x)
        return found

    def _select(self, memory: Memory) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The features, logits and boxes of the best-scoring cells: each [images, queries, ...]."""
        anchors = _anchors(memory.shapes)
        is_used = ((anchors > _BORDER) & (anchors < 1 - _BORDER)).all(axis=1, keepdims=True)
        anchor_logits = np.where(is_used, np.log(anchors / (1 - anchors)), _CERTAIN)
        x = self._cell_norm(self._cell_dense(memory.cells * is_used.astype(np.float32)))
        logits = self._cell_logits(x)
        queries = min(self._dfine.queries, len(anchors))
        best = tf.math.top_k(tf.reduce_max(logits, -1), queries).indices
        x = tf.gather(x, best, batch_dims=1)
        logits = tf.gather(logits, best, batch_dims=1)
        boxes = tf.sigmoid(self._cell_boxes(x) + tf.gather(anchor_logits, best))
        return x, logits, boxes


class _DecoderLayer:
    """Attention among the queries, then gated deformable attention to the maps, and an MLP."""

    def __init__(
        self, scope: Scope, config: DFineConfig, points: tuple[int, ...], classes: int
    ) -> None:
        width = config.width
        self._layer = TransformerLayer(scope, (width, config.mlp_width), config.heads, clamps=True)
        self._sample = DeformableAttention(scope.child("sampling"), width, config.heads, points)
        self._gate = Dense(scope.child("gate"), (2 * width, 2 * width), ZEROS)
        self._gate_norm = LayerNorm(scope.child("gate_norm"), width)
        self.logits = _class_layer(scope, width, classes)
        self._edges = Mlp(scope.child("edges"), (width, width, width, 4 * config.bins), last=ZEROS)
        self._quality = Mlp(scope.child("quality"), (4 * _PEAKS + 4, _QUALITY_WIDTH, 1), last=ZEROS)

    def __call__(
        self,
        x: tf.Tensor,
        positions: tf.Tensor,
        boxes: tf.Tensor,
        memory: Memory,
        mask: tf.Tensor | None,
    ) -> tf.Tensor:
        x = self._layer.attend(x, positions, mask)
        sampled = self._sample(x + positions, boxes, memory)
        gates = tf.sigmoid(self._gate(tf.concat([x, sampled], -1)))
        own_gate, sampled_gate = tf.split(gates, 2, axis=-1)
        x = self._gate_norm(own_gate * x + sampled_gate * sampled)
        return self._layer.feed_forward(x)

    def edges(self, x: tf.Tensor) -> tf.Tensor:
        """What this layer adds to the bins' logits: [images, queries, 4, bins]."""
        return reshaped(self._edges(x), [x.shape[1], 4, -1])

    def quality(self, edges: tf.Tensor) -> tf.Tensor:
        """What sharp distributions add to each class's logit: [images, queries, 1]."""
        peaks = tf.math.top_k(tf.nn.softmax(edges), _PEAKS).values
        peaks = tf.concat([peaks, tf.reduce_mean(peaks, -1, keepdims=True)], -1)
        return self._quality(reshaped(peaks, [edges.shape[1], -1]))


def _class_layer(scope: Scope, width: int, classes: int) -> Dense:
    return Dense(scope.child("classes"), (width, classes), by_fan_in(1 / 3), FIRST_CLASS_BIAS)


def _anchors(shapes: list[tuple[int, int]]) -> np.ndarray:
    """A square for each cell, twice as large on each coarser map: [cells, 4]."""
    found = []
    for number, (rows, columns) in enumerate(shapes):
        x, y = np.meshgrid((np.arange(columns) + 0.5) / columns, (np.arange(rows) + 0.5) / rows)
        side = np.full_like(x, _ANCHOR_SIDE * 2**number)
        found.append(np.stack([x, y, side, side], -1).reshape(-1, 4))
    return np.concatenate(found).astype(np.float32)


def _logit(fractions: tf.Tensor) -> tf.Tensor:
    """The inverse of the sigmoid, kept finite."""
    return tf.math.log(tf.maximum(fractions, 1e-5) / tf.maximum(1 - fractions, 1e-5))


def _frame(images: tf.Tensor) -> tf.Tensor:
    """The canvas's height and width, which D-FINE's boxes are fractions of: [1, 2]."""
    return tf.constant([list(images.shape[1:3])])
