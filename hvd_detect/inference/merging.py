"""Merges the detections of overlapping tiles, and suppresses overlaps across classes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from hvd_detect.evaluation.metrics.matching import overlaps
from hvd_detect.evaluation.predictions import Prediction

# In sides of a tile. A box that ends this near to an inner edge may have been cut by it.
_MARGIN = 0.02
# From this far inside, a tile shows enough around an edge of a box.
_CONTEXT = 0.1
# Within what both tiles show, two boxes of one object overlap by this much.
_SAME_IOU = 0.5


def merge_tiles(tiles: Sequence[Prediction], windows: np.ndarray) -> Prediction:
    """The whole image's detections. windows: [tiles, 4], as `tile_windows` gives them.

    A piece of an object is dropped if a neighbouring tile shows more of it. The others join the
    best detection that they agree with, and each edge comes from the tiles that saw beyond it.
    """
    if len(tiles) == 1:
        return tiles[0]
    tile = np.repeat(np.arange(len(tiles)), [len(each.scores) for each in tiles])
    boxes, scores, labels = (np.concatenate([each[n] for each in tiles]) for n in range(3))
    boxes = boxes + windows[tile][:, [0, 1, 0, 1]]
    room, is_piece = _room(boxes, windows, tile)
    is_whole = room.min(axis=1) > _MARGIN
    rows = np.flatnonzero(~is_piece)
    twins = _twins(boxes, labels, rows, tile, windows)
    groups = _grouped(rows[np.argsort(-scores[rows], kind="stable")].tolist(), twins, tile)
    weights = (room - _MARGIN).clip(0, _CONTEXT) * scores[:, None]
    merged = np.reshape([_fused(boxes[x], weights[x]) for x in groups], (-1, 4))
    best, masks = np.array([each[0] for each in groups], int), []
    if rles := [mask for each in tiles for mask in each.masks]:
        size = windows[-1, [3, 2]].tolist()
        for group in groups:
            parts = [row for row in group if is_whole[row]][:1] or group
            masks.append(coco_mask.merge([_placed(rles[x], windows[tile[x]], size) for x in parts]))
    keypoints = None
    if parts_seen := [each.keypoints for each in tiles if each.keypoints is not None]:
        seen = np.concatenate(parts_seen)
        seen = seen + (windows[tile, :3] * [1, 1, 0])[:, None] * (seen[..., 2:] > 0)
        # Each keypoint comes from the tile that is surest of it.
        surest = [seen[x][seen[x, :, 2].argmax(axis=0), np.arange(seen.shape[1])] for x in groups]
        keypoints = np.reshape(surest, (-1, *seen.shape[1:]))
    return Prediction(merged, scores[best], labels[best], masks, keypoints)


def suppress_across_classes(found: Prediction, max_iou: float) -> Prediction:
    """Greedy NMS, whatever the classes. `found` is by falling score."""
    is_kept = np.ones(len(found.scores), bool)
    for row in range(len(is_kept)):
        if is_kept[row]:
            ious = overlaps(found.boxes[row : row + 1], found.boxes[row + 1 :])[0]
            is_kept[row + 1 :] &= ious <= max_iou
    return found.where(is_kept)


def _room(
    boxes: np.ndarray, windows: np.ndarray, tile: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How far each edge lies inside its tile, [boxes, 4], and which boxes are needless pieces."""
    room, is_piece = np.full(boxes.shape, np.inf), np.zeros(len(boxes), bool)
    for axis in (0, 1):
        starts, side = np.unique(windows[:, axis]), windows[0, axis + 2]
        place = np.searchsorted(starts, windows[tile, axis])
        low, high = boxes[:, axis] / side, boxes[:, axis + 2] / side
        # Of the tile before, of its own, and of the one after.
        before, own, after = (np.r_[-np.inf, starts / side, np.inf][place + n] for n in range(3))
        room[:, axis] = np.where(before > -np.inf, low - own, np.inf)
        room[:, axis + 2] = np.where(after < np.inf, own + 1 - high, np.inf)
        is_piece |= (room[:, axis] <= _MARGIN) & (high < before + 1 - _MARGIN)
        is_piece |= (room[:, axis + 2] <= _MARGIN) & (low > after + _MARGIN)
    return room, is_piece


def _twins(
    boxes: np.ndarray, labels: np.ndarray, rows: np.ndarray, tile: np.ndarray, windows: np.ndarray
) -> dict[int, list[int]]:
    """For each of those rows, the rows of other tiles that show the same object."""
    twins: dict[int, list[int]] = defaultdict(list)
    by_tile = np.split(rows, np.searchsorted(tile[rows], np.arange(1, len(windows))))
    for number, (own, window) in enumerate(zip(by_tile, windows, strict=True)):
        lows, highs = np.maximum(windows[:, :2], window[:2]), np.minimum(windows[:, 2:], window[2:])
        for other in np.flatnonzero((lows < highs).all(axis=1)[:number]):
            shared, theirs = (np.tile(lows[other], 2), np.tile(highs[other], 2)), by_tile[other]
            ious = overlaps(boxes[own].clip(*shared), boxes[theirs].clip(*shared))
            is_same = (ious >= _SAME_IOU) & (labels[own, None] == labels[theirs])
            for first, second in zip(*np.nonzero(is_same), strict=True):
                twins[own[first]].append(theirs[second])
                twins[theirs[second]].append(own[first])
    return twins


def _grouped(rows: list[int], twins: dict[int, list[int]], tile: np.ndarray) -> list[list[int]]:
    """rows: by falling score. A group has at most one of each tile, and starts with its best."""
    free, groups = dict(zip(rows, range(len(rows)), strict=True)), []
    for row in rows:
        if free.pop(row, None) is None:
            continue
        groups.append(group := [row])
        # The group grows while this runs, so that an object may span any number of tiles.
        for member in group:
            for twin in sorted(free.keys() & twins[member], key=free.__getitem__):
                if tile[twin] not in tile[group]:
                    group.append(twin)
                    del free[twin]
    return groups


def _fused(boxes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each edge's weighted mean; or the outermost, where every tile may have cut it."""
    outermost, total = (
        np.r_[boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)],
        weights.sum(axis=0),
    )
    return np.divide((boxes * weights).sum(axis=0), total, out=outermost, where=total > 0)


def _placed(rle: dict[str, Any], window: np.ndarray, size: list[int]) -> dict[str, Any]:
    """A tile's mask as the image's, without drawing one of that size."""
    columns = np.pad(coco_mask.decode(rle).T, [(0, 0), (1, 1)])
    x, y = np.nonzero(columns[:, 1:] != columns[:, :-1])
    changes, times = np.unique((x + window[0]) * size[0] + y + window[1], return_counts=True)
    # A run that ends a column and one that starts the next are one.
    counts = np.diff(np.r_[0, changes[times == 1], size[0] * size[1]])
    return coco_mask.frPyObjects({"size": size, "counts": np.trim_zeros(counts, "b")}, *size)
