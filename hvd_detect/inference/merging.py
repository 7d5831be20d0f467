"""Merges the detections of overlapping tiles, and suppresses overlaps across classes.

Here the detections of all tiles lie in one table, in the order of their tiles. A row is an index
into that table.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from hvd_detect.inference.prediction import Prediction, overlaps

# A box that ends this near to a tile's inner edge, in sides of a tile, may have been cut by it.
_MARGIN = 0.02
# From this far inside, in sides of a tile, a tile shows enough around an edge of a box.
_CONTEXT = 0.1
# Within what both tiles show, two boxes of one object overlap by this much.
_SAME_IOU = 0.5


def merge_tiles(tiles: Sequence[Prediction], windows: np.ndarray) -> Prediction:
    """Returns the whole image's detections. windows: [tiles, 4], as `tile_windows` gives them.

    A piece of an object is dropped if a neighbouring tile shows more of it. The others join the
    best detection that they agree with, and each edge comes from the tiles that saw beyond it.
    """
    if len(tiles) == 1:
        return tiles[0]
    tile_of = np.repeat(np.arange(len(tiles)), [len(tile.scores) for tile in tiles])
    origins = windows[tile_of, :2]
    boxes = np.concatenate([tile.boxes for tile in tiles]) + np.tile(origins, 2)
    scores = np.concatenate([tile.scores for tile in tiles])
    labels = np.concatenate([tile.labels for tile in tiles])

    room, is_needless = _room_in_tile(boxes, windows, tile_of)
    rows = np.flatnonzero(~is_needless)
    twins = _twins(boxes, labels, rows, tile_of, windows)
    by_falling_score = rows[np.argsort(-scores[rows], kind="stable")]
    groups = _group_twins(by_falling_score.tolist(), twins, tile_of)

    edge_weights = (room - _MARGIN).clip(0, _CONTEXT) * scores[:, None]
    merged_boxes = [_merged_box(boxes[group], edge_weights[group]) for group in groups]

    masks = []
    if tile_masks := [mask for tile in tiles for mask in tile.masks]:
        is_uncut = room.min(axis=1) > _MARGIN
        # The last window ends at the image's bottom right corner.
        _, _, width, height = windows[-1].tolist()
        for group in groups:
            uncut = [row for row in group if is_uncut[row]]
            parts = uncut[:1] if uncut else group
            placed = [_placed_mask(tile_masks[row], origins[row], height, width) for row in parts]
            masks.append(coco_mask.merge(placed))

    keypoints = None
    if tile_keypoints := [tile.keypoints for tile in tiles if tile.keypoints is not None]:
        keypoints = _merged_keypoints(np.concatenate(tile_keypoints), origins, groups)

    best = np.array([group[0] for group in groups], int)
    return Prediction(
        np.reshape(merged_boxes, (-1, 4)), scores[best], labels[best], masks, keypoints
    )


def suppress_across_classes(found: Prediction, max_iou: float) -> Prediction:
    """Applies greedy NMS, whatever the classes. `found` is sorted by falling score."""
    is_kept = np.ones(len(found.scores), bool)
    for row in range(len(is_kept)):
        if is_kept[row]:
            (ious,) = overlaps(found.boxes[row : row + 1], found.boxes[row + 1 :])
            is_kept[row + 1 :] &= ious <= max_iou
    return found.where(is_kept)


def _room_in_tile(
    boxes: np.ndarray, windows: np.ndarray, tile_of: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Measures how far each edge of each box lies inside its tile, in sides of a tile.

    Returns that room, [rows, 4], which is infinite towards the image's own border. It also returns
    which boxes are needless, [rows]: those that are cut where a neighbouring tile shows more.
    """
    room = np.full(boxes.shape, np.inf)
    is_needless = np.zeros(len(boxes), bool)
    for low_edge, high_edge in ((0, 2), (1, 3)):  # x, then y
        side = windows[0, high_edge]
        low = boxes[:, low_edge] / side
        high = boxes[:, high_edge] / side

        # Where each box's own tile starts, and where its two neighbours do.
        starts = np.unique(windows[:, low_edge])
        place = np.searchsorted(starts, windows[tile_of, low_edge])
        padded_starts = np.r_[-np.inf, starts / side, np.inf]
        previous_start = padded_starts[place]
        own_start = padded_starts[place + 1]
        next_start = padded_starts[place + 2]

        room[:, low_edge] = np.where(previous_start > -np.inf, low - own_start, np.inf)
        room[:, high_edge] = np.where(next_start < np.inf, own_start + 1 - high, np.inf)
        is_needless |= (room[:, low_edge] <= _MARGIN) & (high < previous_start + 1 - _MARGIN)
        is_needless |= (room[:, high_edge] <= _MARGIN) & (low > next_start + _MARGIN)
    return room, is_needless


def _twins(
    boxes: np.ndarray,
    labels: np.ndarray,
    rows: np.ndarray,
    tile_of: np.ndarray,
    windows: np.ndarray,
) -> dict[int, list[int]]:
    """Finds, for each of those rows, the rows of other tiles that show the same object."""
    twins: dict[int, list[int]] = defaultdict(list)
    rows_of_tile = np.split(rows, np.searchsorted(tile_of[rows], np.arange(1, len(windows))))
    for tile, window in enumerate(windows):
        own = rows_of_tile[tile]
        # The corners of what this tile shares with each earlier one.
        top_lefts = np.maximum(windows[:tile, :2], window[:2])
        bottom_rights = np.minimum(windows[:tile, 2:], window[2:])
        for neighbour in np.flatnonzero((top_lefts < bottom_rights).all(axis=1)):
            theirs = rows_of_tile[neighbour]
            least = np.tile(top_lefts[neighbour], 2)
            most = np.tile(bottom_rights[neighbour], 2)
            ious = overlaps(boxes[own].clip(least, most), boxes[theirs].clip(least, most))
            is_same = (ious >= _SAME_IOU) & (labels[own, None] == labels[theirs])
            for first, second in np.argwhere(is_same):
                twins[own[first]].append(theirs[second])
                twins[theirs[second]].append(own[first])
    return twins


def _group_twins(
    rows: list[int], twins: dict[int, list[int]], tile_of: np.ndarray
) -> list[list[int]]:
    """Groups rows, which come by falling score, into objects.

    A group starts with its best row, and has at most one row of each tile.
    """
    rank_of = {row: rank for rank, row in enumerate(rows)}
    free = set(rows)
    groups = []
    for row in rows:
        if row not in free:
            continue
        free.remove(row)
        group = [row]
        # The group grows while this loop runs, so that an object may span any number of tiles.
        for member in group:
            for twin in sorted(free.intersection(twins[member]), key=rank_of.__getitem__):
                if tile_of[twin] not in tile_of[group]:
                    group.append(twin)
                    free.remove(twin)
        groups.append(group)
    return groups


def _merged_box(boxes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Merges one object's boxes, [boxes, 4], with a weight for each edge, into one box.

    An edge is the weighted mean, or the outermost where every tile may have cut it.
    """
    outermost = np.r_[boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)]
    total = weights.sum(axis=0)
    return np.divide((boxes * weights).sum(axis=0), total, out=outermost, where=total > 0)


def _merged_keypoints(
    keypoints: np.ndarray, origins: np.ndarray, groups: list[list[int]]
) -> np.ndarray:
    """Takes each keypoint of each group from the tile that is surest of it.

    keypoints: [rows, keypoints, 3], within their tiles; origins: [rows, 2]. Returns
    [groups, keypoints, 3], within the image.
    """
    count = keypoints.shape[1]
    scores = keypoints[..., 2]
    # A keypoint without a score has no place either, so it is not moved.
    shifts = np.pad(origins, [(0, 0), (0, 1)])[:, None]
    in_image = keypoints + np.where(scores[..., None] > 0, shifts, 0)
    merged = []
    for group in groups:
        surest = scores[group].argmax(axis=0)
        merged.append(in_image[group][surest, np.arange(count)])
    return np.reshape(merged, (-1, count, 3))


def _placed_mask(
    rle: dict[str, Any], origin: np.ndarray, height: int, width: int
) -> dict[str, Any]:
    """Moves a tile's mask into an image of that size, without drawing a mask so large."""
    left, top = origin
    # An RLE runs down the columns, so its runs follow from where each column changes.
    columns = np.pad(coco_mask.decode(rle).T, [(0, 0), (1, 1)])
    x, y = np.nonzero(columns[:, 1:] != columns[:, :-1])
    changes, times = np.unique((x + left) * height + y + top, return_counts=True)
    # A run that ends a column and one that starts the next are one.
    counts = np.diff(np.r_[0, changes[times == 1], height * width])
    uncompressed = {"size": [height, width], "counts": np.trim_zeros(counts, "b")}
    return coco_mask.frPyObjects(uncompressed, height, width)
