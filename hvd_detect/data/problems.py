"""What is wrong with a dataset, and where."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

from hvd_detect.errors import InputError
from hvd_detect.system import console


class Problem(NamedTuple):
    """One thing that is wrong in a dataset's file."""

    # A `mask` or `keypoint` problem is an error where those are used, and nothing otherwise.
    severity: Literal["error", "warning", "mask", "keypoint"]
    file: str
    place: str  # such as "line 7"; may be empty
    message: str
    # Warnings of one kind are counted instead of listed. A kind starts with a noun in the singular,
    # so "image listed twice" becomes "3 images listed twice".
    kind: str = ""
    stands_for: int = 1  # the number of things of that kind that this problem covers

    def __str__(self) -> str:
        return f"{self.where}: {self.message}"

    @property
    def where(self) -> str:
        return f"{self.file}, {self.place}" if self.place else self.file


class DataError(InputError):
    """An error in a dataset. Its arguments are the file, the place in it and the message."""

    @property
    def problem(self) -> Problem:
        file, place, message = map(str, self.args)
        return Problem("error", file, place, message)

    def __str__(self) -> str:
        return str(self.problem)


@contextmanager
def at_place(file: object, place: str) -> Iterator[None]:
    """Turns a ValueError within the block into a DataError about that place in that file."""
    try:
        yield
    except ValueError as error:
        raise DataError(file, place, error) from error


def has_errors(problems: Iterable[Problem]) -> bool:
    """Whether any of the problems would stop every model."""
    return any(problem.severity == "error" for problem in problems)


def stop_at_errors(
    problems: Sequence[Problem], data: str, masks: bool = False, keypoints: bool = False
) -> None:
    """Raises the first error among the problems, and says how to see the others.

    `data` holds the arguments for `check_data`. Faulty masks and keypoints count as errors only
    with `masks` and `keypoints`.
    """
    severities = {"error"}
    if masks:
        severities.add("mask")
    if keypoints:
        severities.add("keypoint")
    errors = [problem for problem in problems if problem.severity in severities]
    if not errors:
        return
    first, *others = errors
    message = str(first)
    if others:
        follow = "error follows" if len(others) == 1 else "errors follow"
        message += f"\n{len(others)} more {follow}; see: python -m hvd_detect.check_data {data}"
    raise InputError(message)


def warn_briefly(problems: Iterable[Problem], source: str) -> None:
    """Prints the warnings among the problems, with one line for all of a kind."""
    by_kind = defaultdict(list)
    for problem in problems:
        if problem.severity == "warning":
            by_kind[problem.kind or problem].append(problem)
    for first, *rest in by_kind.values():
        if not first.kind:
            console.warn(str(first))
            continue
        noun, _, description = first.kind.partition(" ")
        plural = "es" if noun.endswith("x") else "s"
        count = sum(each.stands_for for each in (first, *rest))
        where = f"first: {first.where}" if count > 1 else first.where
        console.warn(f"{source}: {console.counted(count, noun, plural)} {description} ({where})")
