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

# If none of so many has a rotation, the rest are not opened.
_SAMPLED = 2000
_READERS, _AT_ONCE = 8, 1024


def with_signs(read: Callable[[], Split]) -> Split:
    split = read()
    count = len(split.examples)
    signs = _signs(split, sampled := range(0, count, 1 + count // _SAMPLED))
    if not any(signs):
        return split
    signs = signs if len(sampled) == count else _signs(split, range(count))
    files = (image for image in split.examples.images if isinstance(image, str))
    return replace(split, exif_signs=signs, made_from=(*split.made_from, *files))


def decided_together(sources: Sequence[Source]) -> list[Source]:
    """The same sources. One that is in doubt reads the others."""
    return [
        own._replace(read=partial(_decided, own.read, [x.read for x in sources if x is not own]))
        for own in sources
    ]


def _decided(read: Callable[[], Split], others: Sequence[Callable[[], Split]]) -> Split:
    split = read()
    signs = split.exif_signs
    if not signs.unclear:
        return split
    witness = signs.ignored
    for other in others:
        with suppress(InputError):
            witness = witness or other().exif_signs.ignored
    if not witness:
        return split
    text = (
        f"is used as it is stored, like every image whose size does not show a turn, since "
        f"{witness} was labelled without its EXIF rotation. If that is wrong, set data.exif=apply."
    )
    examples = split.examples.with_exif_ignored()
    settled = replace(split, examples=examples, exif_signs=signs._replace(unclear=""))
    return settled.noting([Problem("warning", signs.unclear, "", text)])


def _signs(split: Split, indices: range) -> ExifSigns:
    def sign(index: int) -> str | None:
        # The checks tell of an image that cannot be read.
        with suppress(DataError):
            return exif_sign(split.examples[index])
        return None

    first: dict[str, str] = {}
    with ThreadPoolExecutor(_READERS) as pool:
        for part in (indices[x : x + _AT_ONCE] for x in range(0, len(indices), _AT_ONCE)):
            for index, found in zip(part, pool.map(sign, part), strict=True):
                if found and found not in first:
                    first[found] = split.examples[index].name
    return ExifSigns(**first)
