"""All that `check_data` finds out about a dataset."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from hvd_detect.config.schema import DataConfig
from hvd_detect.data.checks.faults import find_problems
from hvd_detect.data.checks.left_out import left_out
from hvd_detect.data.classes import as_learnt
from hvd_detect.data.example import Split
from hvd_detect.data.formats.layouts import SHAPES, sources_of
from hvd_detect.data.formats.reading import ReadOptions
from hvd_detect.data.problems import DataError, Problem
from hvd_detect.errors import InputError


@dataclass
class Survey:
    path: str
    format: str | None = None
    splits: dict[str, Split] = field(default_factory=dict)
    findings: list[Problem] = field(default_factory=list)

    @property
    def problems(self) -> list[Problem]:
        """The problems as they count for any model, errors first."""
        return sorted(map(_for_any_model, self.findings), key=lambda each: each.severity != "error")

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.severity == "error"]

    @property
    def classes(self) -> tuple[str, ...]:
        """The classes that a model would have."""
        return next((split.classes for split in self.splits.values()), ())

    @property
    def all_classes(self) -> list[str]:
        return list({name: 0 for split in self.splits.values() for name in split.classes})

    def counts(self) -> dict[str, dict[str, Any]]:
        """Each split's count of images, of boxes that will be used, and of each class's boxes."""
        result, used = {}, set(self.classes)
        for name, split in self.splits.items():
            by_class = dict(zip(split.classes, split.class_counts.tolist(), strict=True))
            boxes = sum(count for each, count in by_class.items() if each in used)
            result[name] = {"images": len(split.examples), "boxes": boxes, "classes": by_class}
            if names := split.skeleton.names:
                marked = (split.examples.objects.keypoints[..., 2] > 0).sum(axis=0).tolist()
                result[name]["keypoints"] = dict(zip(names, marked, strict=True))
        return result

    def as_json(self) -> dict[str, Any]:
        problems = [
            {
                "severity": each.severity,
                "file": each.file,
                "message": ": ".join(filter(None, (each.place, each.message))),
            }
            for each in self.problems
        ]
        found = {"format": self.format, "classes": self.classes}
        return found | {"splits": self.counts(), "problems": problems}

    def as_table(self) -> str:
        counts = self.counts().values()
        rows: list[list[Any]] = [["", *self.splits]]
        rows += [[key, *(each[key] for each in counts)] for key in ("images", "boxes")]
        rows += [
            [f"  {x}", *(each["classes"].get(x, 0) for each in counts)] for x in self.all_classes
        ]
        marked: list[dict[str, int]] = [each.get("keypoints", {}) for each in counts]
        if any(marked):
            rows.append(["keypoints", *(sum(each.values()) for each in marked)])
        names = {name: 0 for each in marked for name in each}
        rows += [[f"  {x}", *(each.get(x, 0) for each in marked)] for x in names]
        width = max(len(row[0]) for row in rows)
        return "\n".join(f"{x:{width}}" + "".join(f"{n:>9}" for n in rest) for x, *rest in rows)


def survey(config: DataConfig) -> Survey:
    """Goes on past every fault that it can."""
    result, problems = Survey(str(config.path)), []

    def note(error: InputError, file: str) -> None:
        plain = Problem(
            "error", file, "", str(error).removeprefix(f"{file}:").removeprefix(f"{file} ").strip()
        )
        problems.append(error.problem if isinstance(error, DataError) else plain)

    try:
        sources = sources_of(config)
    except InputError as error:
        sources = {}
        note(error, result.path)
    for name, source in sources.items():
        result.format = result.format or source.format
        try:
            result.splits[name] = as_learnt(source.read(), config)
            problems += result.splits[name].problems
        except InputError as error:
            note(error, source.name)
    # The images of a label file that could not be read would count as left out.
    was_read = not any(problem.severity == "error" for problem in problems)
    problems += find_problems(result.splits, thorough=True)
    if was_read and result.format not in (None, SHAPES):
        splits = [*result.splits.values(), *_replaced_val(config)]
        problems += left_out([result.path], splits, [str(result.format)], ReadOptions.of(config))
    result.findings = list(dict.fromkeys(problems))
    return result


def _replaced_val(config: DataConfig) -> list[Split]:
    """The dataset's own validation split, if --val stands in for it."""
    with suppress(InputError):
        if config.val and (own := sources_of(replace(config, val=None)).get("val")):
            return [own.read()]
    return []


def _for_any_model(problem: Problem) -> Problem:
    stopped = {"mask": "Mask R-CNN", "keypoint": "a model with keypoints"}.get(problem.severity)
    if not stopped:
        return problem
    return problem._replace(severity="warning", message=f"{problem.message} This stops {stopped}.")
