"""Which split a file's or folder's name stands for."""

import re

SPLITS = ("train", "val", "test")
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_word(name: str) -> str:
    """The word as it is written in the name, or nothing."""
    words = re.findall("[A-Za-z]+", name)
    return next((word for word in words if word.lower() in _SPLIT_OF_WORD), "")


def split_named(name: str) -> str:
    return _SPLIT_OF_WORD.get(split_word(name).lower(), "")


def split_hinted(name: str) -> str:
    """By words that count only where no name has one of the usual ones."""
    words = re.findall("[a-z]+", name.lower())
    return "train" if "trainval" in words else "val" if "eval" in words else ""
