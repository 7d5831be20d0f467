"""What a config makes of its data: the first images of a run, as the model would get them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from hvd_detect.config.loading import Settings
from hvd_detect.data.batch import Batch
from hvd_detect.data.dataset import CheckedData
from hvd_detect.data.keypoints import settle_keypoints
from hvd_detect.evaluation.predictions import Prediction
from hvd_detect.geometry.masks import paste_mask
from hvd_detect.inference.drawing import draw
from hvd_detect.models.registry import spec_of
from hvd_detect.runs.checkpoints import Progress
from hvd_detect.training.feed import Feed
from hvd_detect.training.planning.plan import Plan, settle_recipe

_IMAGES = 12
# Long enough that the heavy augmentations are still on.
_STEPS = 1000


class Preview(NamedTuple):
    caption: str
    picture: Image.Image


def preview(settings: Settings) -> list[Preview]:
    config, data, _ = settle_recipe(settings)
    targets = spec_of(config.model).targets
    dataset = (data or CheckedData(config.data)).for_targets(targets, config.model.keypoints.names)
    config = settle_keypoints(config, dataset.train) if targets == "keypoints" else config
    plan = Plan(config, Path(), dataset, (_IMAGES,), None, None, Progress(), _STEPS)
    feed = Feed(plan, rank=0)
    batch = next(feed.batches(_IMAGES, threads=1)).batch
    previews = []
    for row, example in enumerate(feed.step_examples(0)):
        height, width = batch.sizes[row].numpy().tolist()
        image = Image.fromarray(batch.images[row].numpy().astype(np.uint8))
        classes, edges = dataset.train.classes, config.model.keypoints.edges
        picture = draw(image, _ground_truth(batch, row), classes, show_scores=False, edges=edges)
        name = example.place[1] or Path(example.name).name
        previews.append(Preview(f"{name}, {width} by {height} px", picture))
    return previews


def _ground_truth(batch: Batch, row: int) -> Prediction:
    used = batch.is_object[row].numpy()
    boxes, labels = batch.boxes[row].numpy()[used], batch.labels[row].numpy()[used]
    masks: list[dict[str, object]] = []
    if batch.masks is not None and batch.mask_boxes is not None:
        bitmaps, covered = batch.masks[row].numpy()[used], batch.mask_boxes[row].numpy()[used]
        canvas = batch.images.shape[1], batch.images.shape[2]
        masks = [
            coco_mask.encode(paste_mask(x / 255, box, canvas).view(np.uint8)) if x.any() else {}
            for x, box in zip(bitmaps, covered, strict=True)
        ]
    keypoints = None if batch.keypoints is None else batch.keypoints[row].numpy()[used]
    return Prediction(boxes, np.ones(len(boxes)), labels, masks, keypoints)
