"""Finds the files of a set of TFRecords."""

import glob
import re
from collections import defaultdict

from hvd_detect.data.files.record_files import holds_one_record, matching
from hvd_detect.errors import InputError

_SUFFIX = r"\.(?:tf)?rec(?:ords?)?"
_SHARD = re.compile(r"(?P<stem>.*)[-_](?P<number>\d+)-of-(?P<count>\d+)(?P<suffix>[^/]*)")
_RECORD = re.compile(rf".*({_SUFFIX}(?:-\d+)?|-\d+-of-\d+)(?:\.gz(?:ip)?)?", re.I)
_NUMBERED = re.compile(rf"(?<=[-_])\d+(?={_SUFFIX}$)|(?<=record-)\d+$", re.I)
_SHARD_COUNT = re.compile(r"(.*)@(\d+)(\.[^/]*)?")


def is_record(name: str) -> bool:
    return bool(_RECORD.fullmatch(name))


def is_pattern(path: str) -> bool:
    """Whether the path is a glob, or stands for N shards as `name@N` does."""
    return glob.has_magic(path) or bool(_SHARD_COUNT.fullmatch(path))


def names_records(path: str) -> bool:
    return is_pattern(path) or is_record(path)


def files_of(pattern: str) -> list[str]:
    """Returns the files that a glob or `name@N` stands for."""
    if shards := _SHARD_COUNT.fullmatch(pattern):
        name, count, suffix = shards.groups("")
        pattern = f"{name}[-_]*-of-{int(count):05d}{suffix}"
    files = [file for file in matching(pattern) if not _is_hidden(file)]
    if not files:
        raise InputError(f"no file matches {pattern}. Check the folder and the name.")
    if shards:
        require_all_shards(files)
    return files


def sets_among(files: list[str]) -> dict[str, list[str]]:
    """Groups record files into sets of shards or single files, each under a name for it.

    Files that differ only in a last number are shards too. So are VoTT's, with one image each.
    """
    files = [file for file in files if is_record(file) and not _is_hidden(file)]
    if _has_a_file_for_each_image(files):
        folder = files[0].rpartition("/")[0]
        return {folder: files}
    by_pattern = defaultdict(list)
    for file in files:
        if shard := _SHARD.fullmatch(file):
            pattern = f"{shard['stem']}@{int(shard['count'])}{shard['suffix']}"
        else:
            pattern = _NUMBERED.sub("*", file)
        by_pattern[pattern].append(file)
    sets = {}
    for pattern, members in by_pattern.items():
        is_single_file = len(members) == 1 and "@" not in pattern
        name = members[0] if is_single_file else pattern
        sets[name] = members
    return sets


def _is_hidden(file: str) -> bool:
    return file.rpartition("/")[2].startswith(".")


def _has_a_file_for_each_image(files: list[str]) -> bool:
    if len(files) <= 2 or any(map(_SHARD.fullmatch, files)):
        return False
    return all(map(holds_one_record, files[:20]))


def require_all_shards(files: list[str]) -> None:
    shards = [shard for file in files if (shard := _SHARD.fullmatch(file))]
    if not shards:
        return
    count = int(shards[0]["count"])
    if len(shards) >= count:
        return
    numbers = {int(shard["number"]) for shard in shards}
    # Most tools count shards from 0, and some from 1.
    first = 1 if count in numbers else 0
    absent = next(number for number in range(first, count + 1) if number not in numbers)
    raise InputError(
        f"{shards[0]['stem']} has {len(shards)} of its {count} shards; number {absent} is missing. "
        "Copy the rest, or name those that are there with a glob in quotes."
    )
