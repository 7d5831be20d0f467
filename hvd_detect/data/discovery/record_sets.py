"""Finds the files of a set of TFRecords, and their label map."""

import glob
import re
from collections import defaultdict

from hvd_detect.data.files.record_files import holds_one_record, matching
from hvd_detect.data.formats.label_map import distinct_label_maps
from hvd_detect.errors import InputError

_SUFFIX = r"\.(?:tf)?rec(?:ords?)?"
_SHARD = re.compile(r"(.*)[-_](\d+)-of-(\d+)([^/]*)")
_RECORD = re.compile(rf".*({_SUFFIX}(?:-\d+)?|-\d+-of-\d+)(?:\.gz(?:ip)?)?", re.I)
_NUMBERED = re.compile(rf"(?<=[-_])\d+(?={_SUFFIX}$)|(?<=record-)\d+$", re.I)
_SHARD_COUNT = re.compile(r"(.*)@(\d+)(\.[^/]*)?")


def is_record(name: str) -> bool:
    return bool(_RECORD.fullmatch(name))


def is_pattern(path: str) -> bool:
    return glob.has_magic(path) or bool(_SHARD_COUNT.fullmatch(path))


def names_records(path: str) -> bool:
    return is_pattern(path) or is_record(path)


def files_of(pattern: str) -> list[str]:
    """The files that a glob or `name@N` stands for."""
    if shards := _SHARD_COUNT.fullmatch(pattern):
        name, count, suffix = shards.groups("")
        pattern = f"{name}[-_]*-of-{int(count):05d}{suffix}"
    files = [file for file in matching(pattern) if not file.rpartition("/")[2].startswith(".")]
    if not files:
        raise InputError(f"no file matches {pattern}. Check the folder and the name.")
    if shards:
        require_all_shards(files)
    return files


def sets_among(files: list[str]) -> dict[str, list[str]]:
    """The files of each set of shards, or each single file, under a name for them.

    Files that differ only in a last number are shards too. So are VoTT's, with one image each.
    """
    files = [x for x in files if is_record(x) and not x.rpartition("/")[2].startswith(".")]
    is_plain = len(files) > 2 and not any(map(_SHARD.fullmatch, files))
    if is_plain and all(map(holds_one_record, files[:20])):
        return {files[0].rpartition("/")[0]: files}
    sets = defaultdict(list)
    for file in files:
        if shard := _SHARD.fullmatch(file):
            sets[f"{shard[1]}@{int(shard[3])}{shard[4]}"].append(file)
        else:
            sets[_NUMBERED.sub("*", file)].append(file)
    return {name if "@" in name or each[1:] else each[0]: each for name, each in sets.items()}


def require_all_shards(files: list[str]) -> None:
    shards = [shard for file in files if (shard := _SHARD.fullmatch(file))]
    if shards and len(shards) < (count := int(shards[0][3])):
        found = {int(shard[2]) for shard in shards}
        absent = next(n for n in range(1 if count in found else 0, count + 1) if n not in found)
        raise InputError(
            f"{shards[0][1]} has {len(shards)} of its {count} shards; number {absent} is missing. "
            "Copy the rest, or name those that are there with a glob in quotes."
        )


def label_map_near(file: str) -> str | None:
    folder = re.sub(r"([*?\[\\])", r"\\\1", file.rpartition("/")[0])
    above = folder.rpartition("/")[0]
    for place in (folder, above, f"{above}/annotations", f"{above}/training"):
        maps = distinct_label_maps(matching(f"{place}/*.pbtxt"))
        if len(maps) > 1:
            raise InputError(
                f"{' and '.join(maps)} could each be the label map of {file}. "
                "Name one: data.label_map=FILE"
            )
        if maps:
            return maps[0]
    return None
