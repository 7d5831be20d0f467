"""Finds the faults that no reader sees: in the images, and between splits."""

import hashlib
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from hvd_detect.data.example import Example, Split
from hvd_detect.data.images import check_header, check_pixels, stored_bytes
from hvd_detect.data.problems import DataError, Problem
from hvd_detect.errors import suggestion

UNREADABLE = "image that cannot be read, counting for nothing"

_HEADERS_SAMPLED, _IMAGES_SAMPLED = 1000, 64
_AT_ONCE = 256


def find_problems(
    splits: Mapping[str, Split], thorough: bool, is_val_whole: bool = True
) -> list[Problem]:
    """The problems. If not `thorough`, every image must exist, but only a sample is read.

    A validation split that is not whole will gain held-out images, and so may lack classes.
    """
    problems, fingerprints = [], {}
    for name, split in splits.items():
        if not len(split.examples) and not any(x.severity == "error" for x in split.problems):
            empty = Problem("error", split.source, "", "lists no images.")
            problems.append(empty._replace(severity="warning") if name == "test" else empty)
        found, fingerprints[name] = _inspect_images(split, thorough)
        problems += [*found, *_listed_twice(split)]
    if train := splits.get("train"):
        sound = not any(each.severity == "error" for each in (*train.problems, *problems))
        if sound and train.examples.objects.ignored.all():
            text = f"has no boxes to learn from.{_crowd_hint(train)}"
            problems.append(Problem("error", train.source, "", text))
        problems += [*_never_learnt(train), *_look_alikes(splits)]
        problems += _absent_classes(splits, is_val_whole)
        for name in splits.keys() - {"train"}:
            problems += _repeats(train, splits[name], fingerprints["train"], fingerprints[name])
    return problems


def _inspect_images(split: Split, thorough: bool) -> tuple[list[Problem], list[object]]:
    """The images' problems, and a fingerprint of each image."""
    examples, count = split.examples, len(split.examples)
    fingerprints: list[object] = list(examples.images)
    whole = range(0, count, 1 if thorough else 1 + count // _IMAGES_SAMPLED)
    chosen = {*whole, *range(0, count, 1 + count // _HEADERS_SAMPLED)}
    paths = ((i, image) for i, image in enumerate(examples.images) if isinstance(image, str))
    chosen |= {i for i, path in paths if not os.path.isfile(path)}  # noqa: PTH113

    def inspect(index: int) -> Problem | None:
        example = examples[index]
        try:
            if index not in whole:
                check_header(example)
                return None
            check_pixels(example, content := stored_bytes(example))
        except DataError as error:
            return error.problem._replace(kind=UNREADABLE)
        fingerprints[index] = hashlib.sha1(content).digest()
        return _mask_problem(example) if thorough else None

    order, problems = sorted(chosen), list[Problem]()
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as pool:
        for start in range(0, len(order), _AT_ONCE):
            problems += filter(None, pool.map(inspect, order[start : start + _AT_ONCE]))
    return list(dict.fromkeys(problems)), fingerprints


def _mask_problem(example: Example) -> Problem | None:
    try:
        example.outlines()
    except DataError as error:
        return error.problem._replace(severity="mask")
    return None


def _repeats(
    train: Split, other: Split, in_train: Sequence[object], in_other: Sequence[object]
) -> Iterator[Problem]:
    index_of = {
        each: index for keys in (train.examples.images, in_train) for index, each in enumerate(keys)
    }
    for index, keys in enumerate(zip(other.examples.images, in_other, strict=True)):
        if twins := [index_of[key] for key in keys if key in index_of]:
            yield Problem(
                "warning",
                *other.examples[index].place,
                f"is also in the training data, as {train.examples[twins[0]].name}, which flatters "
                f"the scores on {other.source}. Remove it from one.",
                "image also in the training data, which flatters the scores",
            )


def _listed_twice(split: Split) -> Iterator[Problem]:
    first: dict[str, str] = {}
    for id, image in zip(split.examples.ids, split.examples.images, strict=True):
        if isinstance(image, str) and first.setdefault(image, id) != id:
            text = (
                f"is listed twice in {split.source}, as {first[image]} and {id}. Each time, an "
                "object that only the other has is taught as background. Keep one."
            )
            yield Problem("warning", image, "", text, "image listed twice")


def _never_learnt(train: Split) -> Iterator[Problem]:
    objects = train.examples.objects
    learnt = set(objects.labels[~objects.ignored].tolist())
    for label in sorted(set(objects.labels.tolist()) - learnt) if learnt else ():
        text = f'each "{train.classes[label]}" is a crowd or difficult, so it is not learnt.'
        yield Problem("warning", train.source, "", text + _crowd_hint(train))


def _crowd_hint(split: Split) -> str:
    has_crowds = split.examples.objects.crowd.any()
    return " To learn each crowd as one object, set data.crowds=learn." if has_crowds else ""


def _used(split: Split) -> dict[str, int]:
    counts = zip(split.classes, split.class_counts.tolist(), strict=True)
    return {name: count for name, count in counts if count}


def _look_alikes(splits: Mapping[str, Split]) -> Iterator[Problem]:
    """Warns of class names that look alike. They stay apart: "a" and "A" may be two classes."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for split in splits.values():
        for name in _used(split):
            plain = unicodedata.normalize("NFKC", name).casefold()
            groups[re.sub(r"[\s_.,;-]|(?<=\w{3})s$", "", plain)].setdefault(name, split.source)
    for names in groups.values():
        if len(names) > 1:
            listed = " and ".join(f'"{name}"' for name in names)
            text = f"the classes {listed} look like one, but count as {len(names)}."
            text += " If they are one, give them one name."
            yield Problem("warning", [*names.values()][-1], "", text)
    train = splits["train"]
    counts = _used(train)
    # A slip of the finger is rare beside the name that was meant.
    index = NearNames(sorted((x for x in counts if counts[x] >= 20), key=lambda x: -counts[x]))
    for name, count in ((x, count) for x, count in counts.items() if count <= 5):
        common = [other for other in index.near(name) if counts[other] >= 20 * count]
        if hint := did_you_mean(name, common, closeness=0.8):
            yield Problem(
                "warning", train.source, "", f'class "{name}" has only {count} of the boxes.{hint}'
            )


def _absent_classes(splits: Mapping[str, Split], is_val_whole: bool) -> Iterator[Problem]:
    train = splits["train"]
    trained = _used(train)
    for name, split in splits.items():
        used = _used(split)
        if name == "train":
            absent, effect = [each for each in train.classes if each not in used], "learnt"
        else:
            absent, effect = [each for each in trained if each not in used], "scored there"
        if absent and used and (is_val_whole or name == "train"):
            listed = ", ".join(f'"{each}"' for each in absent[:20]) + (
                ", ..." if len(absent) > 20 else ""
            )
            thing = "image" if split.whole_images else "box"
            text = f"has no {thing} of {listed}, which therefore cannot be {effect}."
            yield Problem("warning", split.source, "", text)
        yield from unknown_classes(split, train.classes)


def unknown_classes(split: Split, classes: Sequence[str]) -> Iterator[Problem]:
    used = _used(split)
    known = set(classes)
    unknown = [name for name in used if name not in known]
    if unknown and len(unknown) == len(used):
        text = (
            f"has none of the model's classes ({', '.join(classes)}); it has "
            f"{', '.join(split.classes)}. Classes are matched by name."
        )
        yield Problem("error", split.source, "", text)
        return
    index = NearNames(classes if unknown else ())
    for name in unknown:
        text = (
            f'class "{name}" is not among those trained, so its {used[name]} boxes are not scored.'
        )
        yield Problem("warning", split.source, "", text + did_you_mean(name, index.near(name)))


_LETTERS_COMPARED = 64
_MOST_CANDIDATES = 20


class NearNames:
    """Two names are near if they are the same with at most one letter taken from each."""

    def __init__(self, names: Iterable[str]) -> None:
        """Of very many near names, the earlier ones are offered."""
        self._by_shortening: dict[str, list[str]] = defaultdict(list)
        for name in names:
            for shortening in _shortenings(name):
                if len(known := self._by_shortening[shortening]) < _MOST_CANDIDATES:
                    known.append(name)

    def near(self, name: str) -> list[str]:
        found = (x for each in _shortenings(name) for x in self._by_shortening.get(each, ()))
        return sorted(set(found) - {name})


def did_you_mean(name: str, candidates: list[str], closeness: float = 0.6) -> str:
    if not candidates:
        return ""
    return suggestion(name[:_LETTERS_COMPARED], candidates[:_MOST_CANDIDATES], closeness)


def _shortenings(name: str) -> set[str]:
    name = name[:_LETTERS_COMPARED].lower()
    return {name, *(name[:n] + name[n + 1 :] for n in range(len(name)))}
