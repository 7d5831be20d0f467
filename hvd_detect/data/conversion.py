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
from hvd_detect.system.output_files import drafting


def convert(config: DataConfig, format: str, output: Path, shards: int | None = None) -> None:
    """Writes a dataset to the folder `output`, as COCO or as TFRecords in `shards` files."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"--output {output} is not an empty folder, and is left untouched.")
    found = survey(config)
    if any(split.whole_images for split in found.splits.values()):
        raise InputError(
            f"{found.path} has a class for each image. Only boxes are converted; a classifier "
            "trains on it as it is."
        )
    # Faulty masks and keypoints are errors here, because the output would silently lack them.
    stop_at_errors(found.findings, shlex.quote(found.path), masks=True, keypoints=True)
    warn_briefly(found.problems, found.path)
    splits = _with_same_classes(found.splits, found.all_classes)
    try:
        output.resolve().parent.mkdir(parents=True, exist_ok=True)
        with drafting(output.resolve()) as folder:
            folder.mkdir()
            if format == "coco":
                write_coco(splits, folder)
            else:
                write_records(splits, folder, shards)
    except OSError as error:
        raise RunError(
            f"cannot write {output}: {error.strerror or error}. Make room or allow writing there."
        ) from error
    flag = f"--data {shlex.quote(str(output))}"
    console.say(f"{found.as_table()}\n\nwritten to {output}; train on it with {flag}")


def _with_same_classes(splits: dict[str, Split], classes: list[str]) -> dict[str, Split]:
    """Gives all splits these classes and the same keypoints, and drops any split without images.

    The classes keep the first split's ids if that has them all, and are numbered from 1 otherwise.
    """
    first = next(iter(splits.values()))
    label_of_id = first.label_of_id
    if len(set(label_of_id.values())) < len(classes):
        label_of_id = {str(label + 1): label for label in range(len(classes))}
    unified = {}
    for name, split in zip(splits, with_same_keypoints(list(splits.values())), strict=True):
        if len(split.examples):
            unified[name] = replace(with_classes(split, classes), label_of_id=label_of_id)
    return unified
