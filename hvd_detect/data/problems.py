"""What is wrong with a dataset, and where."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

from hvd_detect.errors import InputError
from hvd_detect.system import console


class Problem(NamedTuple):
    # A `mask` or `keypoint` problem is an error where those are used, and nothing otherwise.
    severity: Literal["error", "warning", "mask", "keypoint"]
    file: str
    place: str  # such as "line 7"; may be empty
    message: str
    # Warnings of one kind are counted instead of listed, as in "3 boxes KIND".
    kind: str = ""
    stands_for: int = 1  # things of that kind

    def __str__(self) -> str:
        return f"{self.where}: {self.message}"

    @property
    def where(self) -> str:
        return f"{self.file}, {self.place}" if self.place else self.file


class DataError(InputError):
    """Takes the file, the place and the message."""

    @property
    def problem(self) -> Problem:
        file, place, message = map(str, self.args)
        return Problem("error", file, place, message)

    def __str__(self) -> str:
        return str(self.problem)


@contextmanager
def at_place(file: object, place: str) -> Iterator[None]:
    """Gives a ValueError the place in the user's file that it is about."""
    try:
        yield
    except ValueError as error:
        raise DataError(file, place, error) from error


def stop_at_errors(
    problems: Sequence[Problem], data: str, masks: bool = False, keypoints: bool = False
) -> None:
    stopping = "error", masks and "mask", keypoints and "keypoint"
    if errors := [each for each in problems if each.severity in stopping]:
        more = len(errors) - 1
        rest = f"\n{more} more {'error follows' if more == 1 else 'errors follow'}; see: "
        raise InputError(
            f"{errors[0]}" + (f"{rest}python -m hvd_detect.check_data {data}" if more > 0 else "")
        )


def warn_briefly(problems: Iterable[Problem], source: str) -> None:
    by_kind = defaultdict(list)
    for problem in problems:
        if problem.severity == "warning":
            by_kind[problem.kind or problem].append(problem)
    for first, *rest in by_kind.values():
        if not first.kind:
            console.warn(str(first))
            continue
        thing, _, what = first.kind.partition(" ")
        plural = "es" if thing.endswith("x") else "s"
        count = sum(each.stands_for for each in (first, *rest))
        where = f"first: {first.where}" if count > 1 else first.where
        console.warn(f"{source}: {console.counted(count, thing, plural)} {what} ({where})")
