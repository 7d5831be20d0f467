"""Brings datasets, and a model, to one list of keypoints. Keypoints are matched by name."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hvd_detect.config.keys import updated
from hvd_detect.config.model_schema import KeypointConfig
from hvd_detect.config.schema import Config
from hvd_detect.config.validation import require
from hvd_detect.data.example import Skeleton, Split
from hvd_detect.errors import InputError
from hvd_detect.system import console

_PAIRED = {"eye": 0.025, "ear": 0.035, "shoulder": 0.079, "elbow": 0.072, "wrist": 0.062}
_PAIRED |= {"hip": 0.107, "knee": 0.087, "ankle": 0.089}
# COCO's keypoints in their order, each with how far people's marks of it scatter.
COCO_SIGMAS = {"nose": 0.026} | {
    f"{side}_{part}": sigma for part, sigma in _PAIRED.items() for side in ("left", "right")
}
_USUAL_SIGMA = 0.05
_SIDE = re.compile(r"left|right|(?<![a-z])[lr](?![a-z])")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


def numbered(count: int) -> tuple[str, ...]:
    """The names of keypoints that have none."""
    return tuple(str(number) for number in range(1, count + 1))


def sigmas_of(names: Sequence[str], given: Sequence[float] | None = None) -> list[float]:
    if given and len(given) != len(names):
        raise InputError(f"scoring.sigmas takes one for each of the {len(names)} keypoints.")
    if given or set(names) != COCO_SIGMAS.keys():
        return list(given or [_USUAL_SIGMA] * len(names))
    return [COCO_SIGMAS[name] for name in names]


def mirrored_by_name(names: Sequence[str]) -> tuple[int, ...]:
    plain = [name.casefold() for name in names]
    twins = (_SIDE.sub(lambda side: _OTHER_SIDE[side[0]], name) for name in plain)
    return tuple(plain.index(x) if x in plain else own for own, x in enumerate(twins))


def with_keypoints(split: Split, names: Sequence[str]) -> Split:
    """The split with just those keypoints, in that order. One that it lacks is unmarked."""
    old, objects = split.skeleton, split.examples.objects
    if old.names == tuple(names):
        return split
    place = {old.names.index(name): n for n, name in enumerate(names) if name in old.names}
    keypoints = np.zeros((len(objects.labels), len(names), 3), np.float32)
    keypoints[:, list(place.values())] = objects.keypoints[:, list(place)]
    pairs = zip(old.edges[::2], old.edges[1::2], strict=True)
    edges = tuple(place[end] for pair in pairs if place.keys() >= set(pair) for end in pair)
    twins = {place[a]: place[b] for a, b in enumerate(old.mirrored) if {a, b} <= place.keys()}
    mirrored = tuple(twins.get(*each) for each in enumerate(mirrored_by_name(names)) if twins)
    return replace(
        split,
        examples=split.examples.with_objects(objects._replace(keypoints=keypoints)),
        skeleton=Skeleton(tuple(names), edges, mirrored),
    )


def with_same_keypoints(splits: Sequence[Split]) -> list[Split]:
    """Each with the keypoints of all. Unnamed ones take, in order, the names of as many others."""
    lists = dict.fromkeys(split.skeleton.names for split in splits)
    named = [names for names in lists if names != numbered(len(names))]

    def with_names(split: Split) -> Split:
        own = split.skeleton.names
        if not (own and named) or own in named:
            return split
        if len(alike := [names for names in named if len(names) == len(own)]) != 1:
            raise InputError(
                f"{split.source} has {len(own)} keypoints without names, which cannot be matched "
                f"to the other data's: {', '.join(named[0])}. Name them."
            )
        return replace(split, skeleton=split.skeleton._replace(names=alike[0]))

    splits = list(map(with_names, splits))
    names = list({name: 0 for split in splits for name in split.skeleton.names})
    return [with_keypoints(split, names) for split in splits]


def for_model(split: Split, names: Sequence[str] | None) -> Split:
    """The split with a model's keypoints. Where either side has no names, their order decides."""
    own = split.skeleton.names
    if not split.examples.objects.keypoints[..., 2].any():
        raise InputError(
            f"{split.source} has no keypoints. They come from COCO's `keypoints`, YOLO's lines "
            "under a kpt_shape in data.yaml, or a record's image/object/keypoint; for boxes alone, "
            "use model.type=centernet."
        )
    names = tuple(names or own)
    if len(own) == len(names) and numbered(len(own)) in (own, names):
        return replace(split, skeleton=split.skeleton._replace(names=names))
    if lacking := [name for name in names if name not in own]:
        raise InputError(
            f'{split.source} has no keypoint "{lacking[0]}", which model.keypoints.names lists. '
            f"It has: {', '.join(own)}"
        )
    return with_keypoints(split, names)


def settle_keypoints(config: Config, train: Split) -> Config:
    """Fills in what `model.keypoints` leaves to the data, and checks the rest against it."""
    (names, edges, mirrored), given = train.skeleton, config.model.keypoints
    objects, augment = train.examples.objects, config.data.augment
    labels = np.unique(objects.labels[objects.keypoints[..., 2].any(axis=1)]).tolist()
    settled = KeypointConfig(
        names,
        given.mirrored or mirrored or mirrored_by_name(names),
        given.edges or edges or None,
        tuple(labels),
    )
    every = list(range(len(names)))
    is_flipped = (augment.flip or augment.vertical_flip) and not (given.mirrored or mirrored)
    fix = "Set model.keypoints.mirrored, such as [0,2,1], or data.augment.flip=0."
    require(
        {
            f"the keypoints have no names, so a flip cannot tell left from right. {fix}": not (
                is_flipped and len(names) > 1 and names == numbered(len(names))
            ),
            f"model.keypoints.mirrored must list each number from 0 to {every[-1]} once.": (
                sorted(settled.mirrored or ()) == every
            ),
            f"model.keypoints.edges takes pairs of numbers from 0 to {every[-1]}.": (
                len(settled.edges or ()) % 2 == 0 and set(settled.edges or ()) <= set(every)
            ),
            f"model.centernet.keypoint_spreads takes one for each of the {len(names)} keypoints.": (
                len(config.model.centernet.keypoint_spreads or names) == len(names)
            ),
        }
    )
    sigmas_of(names, config.scoring.sigmas)
    if is_flipped and len(names) > 1 and list(settled.mirrored or ()) == every:
        console.warn(f"no two keypoints are named left and right, so a flip swaps none. {fix}")
    return updated(config, {f"model.keypoints.{key}": x for key, x in vars(settled).items()})
