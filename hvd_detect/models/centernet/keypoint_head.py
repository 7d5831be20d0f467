"""CenterNet's keypoints: regressed from an object's centre, then moved to their heatmaps' peaks."""

import numpy as np
import tensorflow as tf

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.data.batch import Batch
from hvd_detect.geometry.alignment import lie_in
from hvd_detect.geometry.shapes import reshaped
from hvd_detect.models.backbones.backbone import cells_inside
from hvd_detect.models.centernet import heatmaps
from hvd_detect.models.centernet.heatmaps import FIRST_HEAT, STRIDE, head
from hvd_detect.models.detections import Detections
from hvd_detect.nn.context import ForwardContext
from hvd_detect.nn.normaliser import MovingNormaliser
from hvd_detect.nn.scope import Scope

# A peak counts from this score up. A keypoint that finds none gets it too.
_LEAST_SCORE = 0.1
_CANDIDATES = 100  # for each keypoint
# A peak must lie within the box grown by the first, and nearer than the second times that side.
_BOX_GROWTH, _REACH = 1.2, 0.3
_FAR = 1e10


class KeypointHead:
    def __init__(self, scope: Scope, width: int, classes: int, config: ModelConfig) -> None:
        assert config.keypoints.names, "settle them first"
        self._config, self._count = config.centernet, len(config.keypoints.names)
        self._has_keypoints = np.isin(range(classes), config.keypoints.labels or range(classes))
        offsets = 2 * (self._count if self._config.offset_per_keypoint else 1)
        self._logits = head(scope.child("heatmaps"), (width, self._count), self._config, FIRST_HEAT)
        self._offsets = head(scope.child("offsets"), (width, offsets), self._config)
        self._from_centre = head(scope.child("regression"), (width, 2 * self._count), self._config)
        self._normaliser = MovingNormaliser(scope, "mean_matches")

    def regress(self, x: tf.Tensor) -> tf.Tensor:
        """Where each cell puts its object's keypoints: [images, cells, keypoints, 2], in px."""
        steps = reshaped(self._from_centre(x), [-1, self._count, 2])
        return (heatmaps.cell_places(*x.shape[1:3])[:, None] + steps) * STRIDE

    def refine(self, x: tf.Tensor, found: Detections, sizes: tf.Tensor) -> tf.Tensor:
        """[images, detections, keypoints, 3]. All is zero for a class that has no keypoints."""
        heat = tf.transpose(heatmaps.local_maxima(self._logits(x), sizes), [0, 2, 1])
        scores, cells = tf.math.top_k(heat, min(_CANDIDATES, heat.shape[2]))
        places = tf.gather(heatmaps.cell_places(*x.shape[1:3]), cells) + self._offsets_at(x, cells)
        # From here, the axes are the images, the keypoints and the detections.
        places, regressed = places * STRIDE, tf.transpose(found.keypoints, [0, 2, 1, 3])
        squares = sum(tf.square(regressed[..., n, None] - places[:, :, None, :, n]) for n in (0, 1))
        squares = tf.where(scores[:, :, None] >= _LEAST_SCORE, squares, _FAR)
        least, nearest = (each[..., 0] for each in tf.math.top_k(-squares, 1))
        places, scores = (tf.gather(each, nearest, batch_dims=2) for each in (places, scores))
        low, high = tf.split(found.boxes[:, None], 2, 3)
        sides = (high - low) * _BOX_GROWTH
        is_near = -least <= tf.square(_REACH * tf.reduce_max(sides, -1))
        is_near &= tf.reduce_max(tf.abs(places - (low + high) / 2) - sides / 2, -1) <= 0
        places = tf.where(is_near[..., None], places, regressed)
        keypoints = tf.concat([places, tf.where(is_near, scores, _LEAST_SCORE)[..., None]], -1)
        has_any = tf.gather(self._has_keypoints.astype(np.float32), found.labels)
        return tf.transpose(keypoints, [0, 2, 1, 3]) * has_any[..., None, None]

    def losses(self, x: tf.Tensor, batch: Batch, context: ForwardContext) -> dict[str, tf.Tensor]:
        assert batch.keypoints is not None
        config, grid, boxes = self._config, x.shape[1:3], batch.boxes / STRIDE
        should_have = tf.gather(self._has_keypoints, batch.labels)
        is_learnt = (batch.keypoints[..., 2] > 0) & (batch.is_object & should_have)[..., None]
        places = tf.where(is_learnt[..., None], batch.keypoints[..., :2], 0.0) / STRIDE
        corners, _ = heatmaps.cell_of(places, *grid)
        deviations = heatmaps.peak_deviations(boxes[..., 2:] - boxes[..., :2], config.peak_iou)
        deviations = deviations[..., None] * list(config.keypoint_spreads or [1.0] * self._count)
        targets = tf.reduce_max(heatmaps.peaks(corners, deviations, is_learnt, *grid), 1)
        targets = tf.transpose(targets, [0, 2, 1])
        # An object whose keypoints nobody marked still has some.
        is_unknown = batch.is_object & ~tf.reduce_any(is_learnt, -1)
        middles = (heatmaps.cell_places(*grid) + 0.5) * STRIDE
        counted = reshaped(cells_inside(x, batch.sizes, 2), [-1])
        counted &= ~lie_in(middles, batch.boxes, (is_unknown | batch.is_ignored) & should_have)
        heat = heatmaps.heat_losses(reshaped(self._logits(x), [-1, self._count]), targets, config)
        heat = tf.reduce_sum(tf.where(counted[..., None] | (targets >= 1), heat, 0.0), [1, 2])
        _, centres = heatmaps.cell_of((boxes[..., :2] + boxes[..., 2:]) / 2, *grid)
        regressed = tf.gather(self.regress(x), centres, batch_dims=1) / STRIDE
        weights = tf.cast(is_learnt, tf.float32)
        sums = {
            "keypoint_heatmap": heat,
            "keypoint_offset": tf.reduce_sum(weights * self._offset_errors(x, places), [1, 2]),
            "keypoint_regression": tf.reduce_sum(
                weights[..., None] * abs(regressed - places), [1, 2, 3]
            ),
        }
        total = self._normaliser(tf.reduce_sum(weights, [1, 2]), context)
        pairs = zip(sums.items(), config.keypoint_weights, strict=True)
        return {name: weight * each / total for (name, each), weight in pairs}

    def _offset_errors(self, x: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
        """places: [images, slots, keypoints, 2]. The mean L1 over the cells around each."""
        radius = self._config.offset_radius
        around = np.indices((2 * radius + 1,) * 2, np.float32).reshape(2, -1).T - radius
        around = around[np.linalg.norm(around, axis=1) <= radius]
        places = tf.transpose(places, [0, 2, 1, 3])[..., None, :]
        corners, cells = heatmaps.cell_of(places + around, *x.shape[1:3])
        offsets = tf.reshape(self._offsets_at(x, reshaped(cells, [self._count, -1])), corners.shape)
        errors = tf.reduce_mean(tf.reduce_sum(abs(corners + offsets - places), -1), -1)
        return tf.transpose(errors, [0, 2, 1])

    def _offsets_at(self, x: tf.Tensor, cells: tf.Tensor) -> tf.Tensor:
        """cells: [images, keypoints, n] -> [images, keypoints, n, 2]"""
        offsets = self._offsets(x)
        each = offsets.shape[-1] // 2
        rows = cells * each + tf.range(self._count)[:, None] % each
        found = tf.gather(reshaped(offsets, [-1, 2]), reshaped(rows, [-1]), batch_dims=1)
        return reshaped(found, [self._count, -1, 2])
