"""An anchor-free detector: the head of GFL (Li et al., 2020), under task-aligned assignment.

Each cell of the pyramid gives a score for each class, and for each edge of its box a distribution
over distances.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.data.batch import Batch
from hvd_detect.geometry import boxes as box_ops
from hvd_detect.geometry.alignment import assign, cells_in_boxes
from hvd_detect.geometry.anchors import cell_centres
from hvd_detect.geometry.shapes import reshaped
from hvd_detect.models.backbones.backbone import norm_spec
from hvd_detect.models.detections import Detections, select_detections
from hvd_detect.models.gfl.config import GflConfig
from hvd_detect.models.heads import HeadLevel, RawHeads
from hvd_detect.models.losses import (
    FIRST_CLASS_BIAS,
    custom_box_loss,
    custom_loss,
    focal_loss,
    hide_unlabelled,
    sum_where,
)
from hvd_detect.models.model import Model
from hvd_detect.models.necks.bifpn import one_stage_pyramid
from hvd_detect.models.rcnn.box_head import regions_of_ground_truth
from hvd_detect.models.rcnn.mask_head import MaskHead
from hvd_detect.nn.context import ForwardContext
from hvd_detect.nn.layers import Conv, Tower, per_anchor
from hvd_detect.nn.normaliser import MovingNormaliser
from hvd_detect.nn.scope import Scope, normal

# The likeliest distance of an edge in a new model, in strides. Each level thus starts with boxes of
# its own size, and finds the objects that suit it.
_FIRST_DISTANCE = 2.5
# The largest fraction by which a true box's edges move before the mask head learns from it.
_MASK_JITTER = 0.1
# The direction in which each edge of a box lies from its cell.
_OUTWARDS = [-1.0, -1.0, 1.0, 1.0]


class _Cells(NamedTuple):
    """The head's outputs for the cells of all levels."""

    logits: tf.Tensor  # [images, cells, classes]
    edges: tf.Tensor  # [images, cells, 4, bins], logits of each distance in strides
    centres: tf.Tensor  # [cells, 2]
    strides: tf.Tensor  # [cells, 1]

    def boxes(self) -> tf.Tensor:
        """Each cell's box, [images, cells, 4], with each edge at the mean of its distribution."""
        bins = tf.range(self.edges.shape[-1], dtype=tf.float32)
        distances = tf.reduce_sum(tf.nn.softmax(self.edges) * bins, -1) * self.strides
        return tf.tile(self.centres, [1, 2]) + distances * _OUTWARDS


class _Level(NamedTuple):
    """The head's outputs for one level."""

    logits: tf.Tensor  # [images, rows, columns, classes]
    edges: tf.Tensor  # [images, rows, columns, 4 * bins]
    centres: tf.Tensor  # [rows * columns, 2]

    def mirrored(self, width: int) -> "_Level":
        """The same outputs, with left and right swapped in images of that width."""
        left, top, right, bottom = tf.split(self.edges, 4, -1)
        edges = tf.concat([right, top, left, bottom], -1)
        grid = tf.reshape(self.centres, [*self.logits.shape[1:3], 2])
        x, y = tf.unstack(tf.reverse(grid, [1]), axis=-1)
        centres = tf.reshape(tf.stack([width - x, y], -1), [-1, 2])
        return _Level(tf.reverse(self.logits, [2]), tf.reverse(edges, [2]), centres)


class _Pass(NamedTuple):
    """The images and their pyramid, at one of `model.gfl.zooms`."""

    images: tf.Tensor  # as they were enlarged and mirrored
    maps: dict[int, tf.Tensor]
    factors: np.ndarray  # [4], which enlarge a box as these images were
    is_mirrored: bool


class Gfl(Model):
    class_layers = ("head/classes/", "mask_head/classes/")
    optional_layers = ("mask_head/",)

    def __init__(self, scope: Scope, config: ModelConfig, classes: int) -> None:
        super().__init__(scope, config, classes)
        gfl: GflConfig = config.gfl
        self._gfl = gfl
        head = scope.child("head")
        width = config.pyramid.channels
        # The levels share the towers but not their statistics, so a batch norm cannot lie there.
        normed = gfl.norm == "group"
        batch_norm = None if normed else norm_spec(config, 1e-3)._replace(kind=gfl.norm)
        self._pyramid = one_stage_pyramid(
            scope.child("pyramid"), self.backbone.channels, config.pyramid, batch_norm
        )
        channels = width, width
        self._class_tower = Tower(
            head.child("class_tower"), channels, gfl.convolutions, normed=normed
        )
        self._box_tower = Tower(head.child("box_tower"), channels, gfl.convolutions, normed=normed)
        self._logits = Conv(
            head.child("classes"),
            (width, classes),
            initial=normal(0.01),
            initial_bias=FIRST_CLASS_BIAS,
        )
        self._edges = Conv(head.child("edges"), (width, 4 * gfl.bins), initial=normal(0.01))
        # This is added to each edge's logits.
        self._prior = -0.5 * np.abs(np.arange(gfl.bins, dtype=np.float32) - _FIRST_DISTANCE)
        self._normaliser = MovingNormaliser(head, "mean_matches")
        self._mask_head = None
        if self.spec.targets == "masks":
            self._mask_head = MaskHead(
                scope.child("mask_head"), channels, classes, config.mask_head, config.box_head
            )

    def predict(self, images: tf.Tensor, sizes: tf.Tensor) -> Detections:
        passes = self._passes(images)
        candidates = [self._candidates(each) for each in passes]
        boxes, scores = (tf.concat(each, 1) for each in zip(*candidates, strict=True))
        found = select_detections(boxes[:, :, None], scores, sizes, self.config.detections)
        if self._mask_head is None:
            return found
        first = passes[0]
        logits = self._mask_head.logits(first.maps, found.boxes * first.factors, found.labels)
        return found._replace(masks=tf.sigmoid(logits))

    def raw_heads(self, images: tf.Tensor) -> RawHeads:
        passes = self._passes(images)
        levels = [self._head_level(each, level) for each in passes for level in each.maps]
        coding = {"scores": "sigmoid", "boxes": "distances", "bin_biases": self._prior.tolist()}
        return RawHeads(levels, coding)

    def losses(self, batch: Batch, context: ForwardContext) -> dict[str, tf.Tensor]:
        config = self._gfl
        plain = self._pass(batch.images)
        maps = plain.maps
        cells = self._cells(plain)
        boxes = cells.boxes()
        # A cell's quality is the score that it should learn, which is zero for a negative.
        slots, quality = assign(
            tf.stop_gradient(boxes),
            tf.stop_gradient(tf.sigmoid(cells.logits)),
            cells.centres,
            (batch.boxes, batch.labels, batch.is_object),
            config.positives,
            (config.score_power, config.iou_power),
            least_side=2.0 ** min(maps),
        )
        targets = tf.gather(batch.boxes, slots, batch_dims=1)
        labels = tf.one_hot(tf.gather(batch.labels, slots, batch_dims=1), self.classes)
        is_in_crowd = cells_in_boxes(cells.centres, batch.boxes, batch.is_ignored)
        is_positive = quality > 0
        counted = is_positive | ~is_in_crowd
        total = self._normaliser(tf.reduce_sum(quality, 1), context)

        def over_positives(losses: tf.Tensor) -> tf.Tensor:
            return tf.reduce_sum(quality * losses, 1) / total

        logits = hide_unlabelled(cells.logits, batch.labelled, is_positive)
        class_losses = self._class_losses(logits, labels * quality[..., None])
        terms = {
            "class": config.class_weight * sum_where(counted, class_losses) / total,
            "box": config.box_weight * over_positives(self._box_losses(boxes, targets)),
            "edges": config.edge_weight * over_positives(_edge_losses(cells, targets)),
        }
        if self._mask_head:
            samples = self.config.mask_head.samples
            regions = regions_of_ground_truth(batch, self.classes, samples, _MASK_JITTER)
            terms["mask"] = self._mask_head.loss(maps, regions, batch)
        return terms

    def _passes(self, images: tf.Tensor) -> list[_Pass]:
        return [
            self._pass(images, zoom, is_mirrored=self._gfl.mirror and number % 2 == 1)
            for number, zoom in enumerate(self._gfl.zooms)
        ]

    def _pass(self, images: tf.Tensor, zoom: float = 1.0, is_mirrored: bool = False) -> _Pass:
        height, width = images.shape[1:3]
        # A side grows by whole cells of the coarsest level, since the cells' centres can depend on
        # whether a stride divides the side.
        cell = 2**self.config.pyramid.max_level
        rows, columns = (side + cell * round((zoom - 1) * side / cell) for side in (height, width))
        if (rows, columns) != (height, width):
            images = tf.image.resize(tf.cast(images, tf.float32), (rows, columns))
        if is_mirrored:
            images = tf.reverse(tf.cast(images, tf.float32), [2])
        factors = np.array([columns / width, rows / height] * 2, np.float32)
        return _Pass(images, self._pyramid(self.backbone(images)), factors, is_mirrored)

    def _candidates(self, seen: _Pass) -> tuple[tf.Tensor, tf.Tensor]:
        """The boxes on the canvas, [images, cells, 4], and the scores, [images, cells, classes]."""
        cells = self._cells(seen)
        return cells.boxes() / seen.factors, tf.sigmoid(cells.logits)

    def _head_level(self, seen: _Pass, level: int) -> HeadLevel:
        logits, edges, centres = self._level(seen, level)
        stride = 2**level
        # A cell has one anchor, whose sides are the units of its distances.
        anchors = tf.concat([centres - stride / 2, centres + stride / 2], 1) / seen.factors
        return HeadLevel(logits, edges, anchors)

    def _level(self, seen: _Pass, level: int) -> _Level:
        """Runs the head on one level. The outputs of a mirrored pass are turned back."""
        x = seen.maps[level]
        height, width = seen.images.shape[1:3]
        outputs = _Level(
            logits=self._logits(self._class_tower(x)),
            edges=self._edges(self._box_tower(x)),
            centres=cell_centres(x.shape[1:3], (height, width), 2**level, self.config.anchors),
        )
        return outputs.mirrored(width) if seen.is_mirrored else outputs

    def _class_losses(self, logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """Each cell's loss: [images, cells, classes] twice -> [images, cells]."""
        if self._gfl.class_loss == "focal":
            return tf.reduce_sum(focal_loss(logits, targets, gamma=2), -1)
        return custom_loss(self._gfl.class_loss, "class_loss", logits, targets)

    def _box_losses(self, boxes: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """Each cell's loss: [images, cells, 4] twice -> [images, cells]."""
        if self._gfl.box_loss == "giou":
            return 1 - box_ops.generalized_iou(boxes, targets)
        return custom_box_loss(self._gfl.box_loss, boxes, targets)

    def _cells(self, seen: _Pass) -> _Cells:
        bins = self._gfl.bins
        levels = []
        for level in seen.maps:
            logits, edges, centres = self._level(seen, level)
            logits = per_anchor(logits, self.classes)
            edges = per_anchor(edges, 4 * bins)
            strides = tf.fill([centres.shape[0], 1], 2.0**level)
            levels.append((logits, edges, centres, strides))
        logits, edges, centres, strides = (tf.concat(x, -2) for x in zip(*levels, strict=True))
        edges = reshaped(edges, [-1, 4, bins]) + self._prior
        return _Cells(logits, edges, centres, strides)


def _edge_losses(cells: _Cells, targets: tf.Tensor) -> tf.Tensor:
    """The distribution focal loss: cross-entropy against the two bins beside the true distance.

    targets: [images, cells, 4]. Returns each cell's mean over its edges, [images, cells].
    """
    bins = cells.edges.shape[-1]
    offsets = (targets - tf.tile(cells.centres, [1, 2])) * _OUTWARDS
    distances = tf.clip_by_value(offsets / cells.strides, 0, bins - 1)
    shares = tf.nn.relu(1 - tf.abs(distances[..., None] - tf.range(bins, dtype=tf.float32)))
    return -tf.reduce_sum(shares * tf.nn.log_softmax(cells.edges), [2, 3]) / 4
