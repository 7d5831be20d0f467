"""A checkpoint's threshold: the score from which its detections are worth showing."""

import json
from contextlib import suppress
from pathlib import Path

from hvd_detect.errors import InputError
from hvd_detect.runs.checkpoints import write_durably
from hvd_detect.runs.folder import LOG, WATCH_LOG, read_records

_NAME = "threshold.json"


def stored_threshold(checkpoint: Path, step: int) -> float | None:
    """The one that `evaluate` left with the checkpoint, or else the one in its run's logs."""
    if (path := checkpoint / _NAME).exists():
        try:
            return float(json.loads(path.read_bytes())["threshold"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged. Delete it, and run evaluate again.") from error
    folder = checkpoint.resolve().parent
    for name in (LOG, WATCH_LOG) if folder.name == "checkpoints" else ():
        # A damaged log must not keep a sound checkpoint from being used.
        with suppress(InputError):
            for record in read_records(folder.parent, name):
                if record["step"] == step and "threshold" in record:
                    return record["threshold"]
    return None


def keep_threshold(checkpoint: Path, threshold: float) -> None:
    write_durably(checkpoint / _NAME, json.dumps({"threshold": threshold}).encode())
