"""Converts a whole dataset. The output folder appears whole, or not at all."""

import shlex
from dataclasses import replace
from pathlib import Path

from hvd_detect.config.schema import DataConfig
from hvd_detect.data.checks.survey import survey
from hvd_detect.data.classes import with_classes
from hvd_detect.data.example import Split
from hvd_detect.data.formats.writers import write_coco, write_records
from hvd_detect.data.keypoints import with_same_keypoints
from hvd_detect.data.problems import stop_at_errors, warn_briefly
from hvd_detect.errors import InputError, RunError
from hvd_detect.system import console
from hvd_detect.system.output_files import scratch_folder


def convert(config: DataConfig, format: str, output: Path, shards: int | None = None) -> None:
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"--output {output} is not an empty folder, and is left untouched.")
    found = survey(config)
    if any(split.whole_images for split in found.splits.values()):
        raise InputError(
            f"{found.path} has a class for each image. Only boxes are converted; a classifier "
            "trains on it as it is."
        )
    # A faulty mask or keypoint would be lost.
    stop_at_errors(found.findings, shlex.quote(found.path), masks=True, keypoints=True)
    warn_briefly(found.problems, found.path)
    splits = _with_all_classes(found.splits, found.all_classes)
    try:
        output.resolve().parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(output.resolve().parent) as scratch:
            (folder := Path(scratch, "data")).mkdir()
            if format == "coco":
                write_coco(splits, folder)
            else:
                write_records(splits, folder, shards)
            folder.rename(output.resolve())
    except OSError as error:
        raise RunError(
            f"cannot write {output}: {error.strerror or error}. Make room or allow writing there."
        ) from error
    flag = f"--data {shlex.quote(str(output))}"
    console.say(f"{found.as_table()}\n\nwritten to {output}; train on it with {flag}")


def _with_all_classes(splits: dict[str, Split], classes: list[str]) -> dict[str, Split]:
    """And with the first split's ids, where it has them all."""
    ids = next(iter(splits.values())).label_of_id
    if len(set(ids.values())) < len(classes):
        ids = {str(label + 1): label for label in range(len(classes))}
    return {
        name: replace(with_classes(split, classes), label_of_id=ids)
        for name, split in zip(splits, with_same_keypoints(list(splits.values())), strict=True)
        if len(split.examples)
    }
