"""Reads YOLO's labels without a data.yaml: Darknet, LabelImg, CVAT, Label Studio and Roboflow."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hvd_detect.data.discovery.image_files import files_in
from hvd_detect.data.discovery.split_lists import darknet_settings
from hvd_detect.data.example import Split
from hvd_detect.data.files.text_files import is_number, read_lines
from hvd_detect.data.formats.label_files import Format, LabelFiles
from hvd_detect.data.formats.reading import ReadOptions
from hvd_detect.data.formats.yolo import Names, YoloLines, read_description, words_of
from hvd_detect.data.problems import DataError, Problem
from hvd_detect.errors import InputError

_NAMES = re.compile(r".*\.(names|labels)|(predefined_)?classes\.txt|(labels|names)\.txt", re.I)


def _recognises(_: Path, start: str) -> bool:
    lines = (words_of(line) for line in start[: 2**16].splitlines())
    words = next(filter(None, lines), [])
    return len(words) > 4 and all(map(is_number, words[:5]))


def _read(given: LabelFiles, reading: ReadOptions) -> Split:
    builder = given.builder(reading)
    lines = YoloLines(builder, reading.yolo_points)
    named = {
        x: _names_near(x, given.root, reading.label_map) for x in {y.parent for y in given.files}
    }
    if unnamed := [x for x in given.files if not named[x.parent]]:
        text = (
            "has no classes.txt or obj.names, so the numbers are the names. Put one beside the "
            "labels, with a name on each line."
        )
        builder.problems.append(Problem("warning", str(unnamed[0].parent), "", text))
    used = {x.file for x in named.values() if x and x.file and not reading.label_map}
    for file in sorted(x for x in used if not x.is_relative_to(given.root)):
        text = "names the classes, from outside the dataset. data.label_map names another."
        builder.problems.append(Problem("warning", str(file), "", text))
    numbered = _numbered(unnamed)
    for folder in sorted(named):
        lines.learn(names := named[folder] or numbered)
        builder.made_from += filter(None, [names.file])
    builder.made_from.append(given.root.parent)
    for file in given.files:
        with builder.noting_errors():
            if image := given.image_for(file, ""):
                lines.add(image, file, named[file.parent] or numbered)
    for image in given.unlabelled:
        lines.add(image, None, numbered)
        text, kind = "has no label file, and so no objects.", "image without labels, as background"
        builder.problems.append(Problem("warning", str(image), "", text, kind))
    return lines.finish()


def _names_near(folder: Path, root: Path, chosen: str | None) -> Names | None:
    """From the nearest list, up to the folder above the root."""
    if chosen:
        return _read_names(Path(chosen))
    above = [x for x in (folder, *folder.parents) if x.is_relative_to(root.parent)]
    places = [each for x in above[:-1] for each in (x, x / "data", x / "cfg")]
    for place in (*places, *above[-1:]):
        if named := darknet_settings(place).get("names"):
            return _read_names(named)
        files = files_in(place, {".names", ".labels", ".txt"})
        found = [_read_names(file) for file in files if _NAMES.fullmatch(file.name)]
        if other := next((x for x in found if x.by_id != found[0].by_id), None):
            raise InputError(
                f"{found[0].file} and {other.file} could each name the classes. "
                "Choose one: data.label_map=FILE"
            )
        if found:
            return found[0]
        for file in (x for x in files_in(place, {".yaml"}) if x.stem in ("data", "dataset")):
            return Names(file, read_description(file).names)
    return None


def _read_names(file: Path) -> Names:
    lines = read_lines(file)
    if not lines:
        raise DataError(file, "", "lists no class. Write a name on each line.")
    if gap := next((n for n, (line, _) in enumerate(lines, 1) if line != n), None):
        # Where every other line is empty, an editor has doubled the line ends.
        is_doubled = len({line - 2 * n for n, (line, _) in enumerate(lines)}) == 1
        if not is_doubled:
            text = "is empty, so which number each later name has is unclear. Remove or fill it."
            raise DataError(file, f"line {gap}", text)
    return Names(file, {str(id): name for id, (_, name) in enumerate(lines)})


def _numbered(files: Sequence[Path]) -> Names:
    ids = set()
    for file in files:
        # Faults are told when the lines are read.
        with suppress(DataError):
            firsts = (word for _, line in read_lines(file) for word in words_of(line)[:1])
            ids |= {
                int(x[1]) for x in (re.fullmatch(r"([0-9]{1,9})(\.0*)?", y) for y in firsts) if x
            }
    return Names(None, {str(id): str(id) for id in sorted(ids)})


DARKNET = Format("yolo", ".txt", _recognises, _read)
