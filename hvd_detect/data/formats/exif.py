"""Decides for a whole dataset whether its labeller saw the photographs turned as EXIF says.

A quarter turn shows in the annotated size. A half turn or a mirroring does not, and so it follows
what the other photographs show.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

from hvd_detect.data.discovery.sources import Source
from hvd_detect.data.example import ExifSigns, Split
from hvd_detect.data.images import exif_sign
from hvd_detect.data.problems import DataError, Problem
from hvd_detect.errors import InputError

# If none of so many images has a rotation, the rest are not opened.
_SAMPLED = 2000
_READING_THREADS = 8
_QUEUED_AT_ONCE = 1024


def with_signs(read: Callable[[], Split]) -> Split:
    """Reads a split, and records what its annotated sizes show about EXIF rotations."""
    split = read()
    count = len(split.examples)
    sampled = range(0, count, 1 + count // _SAMPLED)
    signs = _signs(split, sampled)
    if not any(signs):
        return split
    if len(sampled) < count:
        signs = _signs(split, range(count))
    files = [image for image in split.examples.images if isinstance(image, str)]
    return replace(split, exif_signs=signs, made_from=(*split.made_from, *files))


def decided_together(sources: Sequence[Source]) -> list[Source]:
    """Returns the sources, changed so that one whose rotations are unclear asks the others."""
    decided = []
    for source in sources:
        others = [other for other in sources if other is not source]
        decided.append(source._replace(read=partial(_read_and_decide, source, others)))
    return decided


def _read_and_decide(source: Source, others: Sequence[Source]) -> Split:
    split = source.read()
    signs = split.exif_signs
    if not signs.unclear:
        return split
    witness = signs.ignored or _first_labelled_as_stored(others)
    if not witness:
        return split
    text = (
        f"is used as it is stored, like every image whose size does not show a turn, since "
        f"{witness} was labelled without its EXIF rotation. If that is wrong, set data.exif=apply."
    )
    examples = split.examples.with_exif_ignored()
    settled = replace(split, examples=examples, exif_signs=signs._replace(unclear=""))
    return settled.noting([Problem("warning", signs.unclear, "", text)])


def _first_labelled_as_stored(sources: Sequence[Source]) -> str:
    """Returns the name of an image that was labelled without its rotation, or else ""."""
    for source in sources:
        with suppress(InputError):
            if name := source.read().exif_signs.ignored:
                return name
    return ""


def _signs(split: Split, indices: range) -> ExifSigns:
    def sign_of(index: int) -> str | None:
        # An image that cannot be read is reported by the checks.
        with suppress(DataError):
            return exif_sign(split.examples[index])
        return None

    first_with_sign: dict[str, str] = {}
    with ThreadPoolExecutor(_READING_THREADS) as pool:
        for start in range(0, len(indices), _QUEUED_AT_ONCE):
            part = indices[start : start + _QUEUED_AT_ONCE]
            for index, sign in zip(part, pool.map(sign_of, part), strict=True):
                if sign and sign not in first_with_sign:
                    first_with_sign[sign] = split.examples[index].name
    return ExifSigns(**first_with_sign)
