"""Joins the splits of several datasets into one."""

from collections.abc import Sequence

import numpy as np

from hvd_detect.data.classes import with_classes
from hvd_detect.data.example import Examples, Objects, Skeleton, Split
from hvd_detect.data.keypoints import with_same_keypoints
from hvd_detect.data.outline_store import OutlineStore
from hvd_detect.errors import InputError


def join(splits: Sequence[Split]) -> Split:
    """Their images in order, with the first one's classes, and then each new name."""
    first = splits[0]
    if len(splits) == 1:
        return first
    if other := next((x for x in splits if x.whole_images != first.whole_images), None):
        raise InputError(
            f"{first.source} and {other.source} cannot be joined: one has boxes, and the other a "
            "class for each image. Give sets of one kind."
        )
    if empty := next((x for x in splits if not len(x.examples) and not x.problems), None):
        raise InputError(f"{empty.source} lists no images. Leave it out.")
    classes = tuple({name: 0 for split in splits for name in split.classes})
    splits = with_same_keypoints(splits)
    parts = [with_classes(split, classes).examples for split in splits]
    skeletons = [split.skeleton for split in splits]
    store, columns, start = OutlineStore(), [], 0
    for part in parts:
        keys = store.add_all(part.outline_store, part.objects.outline_keys)
        columns.append(part.objects._replace(image=part.objects.image + start, outline_keys=keys))
        start += len(part)
    store.pack()
    examples = Examples(
        # Sets number their images alike.
        [f"{number}:{id}" for number, part in enumerate(parts, 1) for id in part.ids],
        [image for part in parts for image in part.images],
        np.concatenate([part.sizes for part in parts]),
        Objects(*map(np.concatenate, zip(*columns, strict=True))),
        store,
        np.concatenate([part.as_stored for part in parts]),
    )
    # So they do their classes, and only the first one's ids are kept.
    return Split(
        " + ".join(split.source for split in splits),
        examples,
        classes,
        first.label_of_id,
        tuple(problem for split in splits for problem in split.problems),
        whole_images=first.whole_images,
        skeleton=Skeleton(*(max(x, key=len) for x in zip(*skeletons, strict=True))),
    )
