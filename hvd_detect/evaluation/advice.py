"""The kinds of error in words, and what usually helps against each."""

from collections.abc import Mapping
from typing import NamedTuple


class Wording(NamedTuple):
    """How a kind of error is named and explained to the user."""

    title: str
    meaning: str
    remedy: str


WORDS = {
    "wrong_class": Wording(
        "wrong class",
        "objects are found, but given another class",
        "Train for longer, check that classes which look alike are labelled consistently, and add "
        "images of the rare ones or set data.repeat_below",
    ),
    "poor_box": Wording(
        "poor box",
        "objects are found, but their boxes overlap them by less than half",
        "Raise data.size, train for longer, and check that the labelled boxes are tight",
    ),
    "class_and_box": Wording(
        "class and box",
        "detections lie near an object, with both a wrong class and a poor box",
        "Train for longer, or start from a pretrained detector with --config auto",
    ),
    "duplicate": Wording(
        "duplicate",
        "an object is found more than once",
        "Lower model.detections.nms_iou",
    ),
    "background": Wording(
        "background",
        "detections lie where no object is labelled",
        "Look for missing labels with evaluate --report, and add images of what is mistaken for "
        "an object",
    ),
    "missed": Wording(
        "missed",
        "objects have no detection at all",
        "If they are small, raise data.size or set data.tile; otherwise train for longer, or add "
        "images like them",
    ),
}
# An error that costs less AP50 than this gets no advice.
_LEAST_LOSS = 0.005


def advice(errors: Mapping[str, float]) -> str:
    """Returns advice on the largest error. `errors` has the AP50 that each kind costs."""
    largest = max(errors, key=errors.__getitem__)
    if errors[largest] < _LEAST_LOSS:
        return f"No kind of error costs more than {_LEAST_LOSS} of AP50 by itself."
    words = WORDS[largest]
    return f'The largest loss is "{words.title}": {words.meaning}. {words.remedy}.'
