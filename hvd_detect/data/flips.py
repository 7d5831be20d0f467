"""Decides from the data whether a new run may flip and turn its images."""

import unicodedata
from collections.abc import Sequence, Set
from typing import NamedTuple

from hvd_detect.config.keys import flatten, updated
from hvd_detect.config.schema import Config
from hvd_detect.data import sides
from hvd_detect.data.example import Split
from hvd_detect.data.keypoints import MIRRORED_FIX, unknown_partners
from hvd_detect.data.mirror_images import mirrored_look
from hvd_detect.system import console

# So many classes of one character each, with a letter among them, are taken for an alphabet.
_LEAST_ALPHABET = 10
_MIRROR = "model.gfl.mirror"


class _Change(NamedTuple):
    """An augmentation that may change what an object is."""

    key: str
    title: str
    opposites: sides.Opposites  # the words that it turns into each other
    axis: int | None  # the axis of the image that it reverses, if it is a flip


_FLIP = _Change("data.augment.flip", "a flip", sides.LEFT_AND_RIGHT, axis=1)
_VERTICAL_FLIP = _Change("data.augment.vertical_flip", "a vertical flip", sides.UP_AND_DOWN, axis=0)
_QUARTER_TURN = _Change("data.augment.quarter_turn", "a quarter turn", sides.DIRECTIONS, axis=None)


def settle_flips(config: Config, train: Split, users_keys: Set[str]) -> Config:
    """Turns off each flip or turn that would teach wrong labels, and says why.

    If that leaves no horizontal flip, it also turns off mirroring at prediction. A setting that
    the user has given stays as it is, with a warning.
    """
    chances = flatten(config)
    for change in (_FLIP, _VERTICAL_FLIP, _QUARTER_TURN):
        chance = chances[change.key]
        if not chance:
            continue
        if change.key in users_keys:
            # `settle_keypoints` refuses keypoints that such a flip cannot swap.
            if reason := _classes_reason(train, change):
                console.warn(f"{reason}. Unless you mean that, set {change.key}=0.")
            continue
        reason = None if change.axis is None else _keypoints_reason(config, train)
        if not reason and (harm := _classes_reason(train, change)):
            reason = f"{harm}. To keep it, add {change.key}={chance:g} to the command"
        if reason:
            console.say(f"{change.key}=0: {reason}")
            config = updated(config, {change.key: 0.0})
    return _settle_mirror(config, users_keys)


def _settle_mirror(config: Config, users_keys: Set[str]) -> Config:
    """Turns off mirrored passes in a run without flips, where they might find the wrong class."""
    if config.data.augment.flip or not flatten(config)[_MIRROR]:
        return config
    reason = "the run has no flips, so it never learns what a mirror image shows"
    if _MIRROR in users_keys:
        console.warn(f"{reason}. Unless you mean to predict on one, set {_MIRROR}=false.")
        return config
    console.say(f"{_MIRROR}=false: {reason}")
    return updated(config, {_MIRROR: False})


def why_not_flipped(train: Split) -> str | None:
    """Says why a new run with the default settings would not flip these images, if it would not."""
    if reason := _classes_reason(train, _FLIP):
        return reason
    reason = _keypoints_reason(Config(), train)
    return reason and f"for a model that learns keypoints, {reason}"


def _keypoints_reason(config: Config, train: Split) -> str | None:
    if unknown := unknown_partners(config, train):
        return f"{unknown}. To flip, set {MIRRORED_FIX}"
    return None


def _classes_reason(train: Split, change: _Change) -> str | None:
    """Says why that change would give objects the wrong class, if it would."""
    counts = train.class_counts
    names = [name for name, count in zip(train.classes, counts, strict=True) if count]
    evidence = _evidence_in_names(names, change)
    if not evidence and change.axis is not None:
        evidence = mirrored_look(train, change.axis)
    return evidence and f"{change.title} would teach wrong classes, since {evidence}"


def _evidence_in_names(names: Sequence[str], change: _Change) -> str | None:
    for index, other in sides.partners_by_name(names, change.opposites).items():
        return f'"{names[index]}" and "{names[other]}" differ by their direction'
    if change is not _VERTICAL_FLIP:
        for name in filter(sides.names_a_side, names):
            return f'"{name}" names a side'
    characters = [name for name in names if _is_one_narrow_character(name)]
    if len(characters) >= _LEAST_ALPHABET and any(map(str.isalpha, characters)):
        return "the classes are letters"
    return None


def _is_one_narrow_character(name: str) -> bool:
    """A wide one does not count: in Chinese, Japanese and Korean it may be a word, such as cat."""
    return len(name) == 1 and unicodedata.east_asian_width(name) != "W"
