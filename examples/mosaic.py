"""A transform that takes four images: data.transforms=[examples.mosaic:Mosaic]"""

from dataclasses import dataclass

import numpy as np

from hvd_detect.extend import Sample


@dataclass(frozen=True)
class Mosaic:
    """Sometimes tiles four images two by two. The loader shrinks the result to the usual size."""

    chance: float = 0.5
    examples = 4

    def __call__(self, samples: list[Sample], seed: int, position: int) -> Sample:
        # All chance comes from the seed, so any rank would make the same image.
        random = np.random.default_rng(seed)
        if random.random() >= self.chance:
            return samples[0]
        height, width = np.max([each.image.shape[:2] for each in samples], axis=0)
        image = np.full((2 * height, 2 * width, 3), 114, np.uint8)
        boxes = []
        for tile, sample in zip(random.permutation(4), samples, strict=True):
            top = tile // 2 * height
            left = tile % 2 * width
            rows, columns, _ = sample.image.shape
            image[top : top + rows, left : left + columns] = sample.image
            boxes.append(sample.boxes + np.array([left, top, left, top]))
        # Each mask is stretched over its own box, so it moves with that.
        masks = [each.masks for each in samples if each.masks is not None]
        return Sample(
            image,
            np.concatenate(boxes),
            np.concatenate([each.labels for each in samples]),
            np.concatenate([each.is_ignored for each in samples]),
            np.concatenate(masks) if masks else None,
        )
