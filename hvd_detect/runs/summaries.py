"""Writes TensorBoard's event files, without loading TensorFlow."""

import io
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL.Image import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


def scalars_of(record: Mapping[str, Any]) -> dict[str, float]:
    """Returns the floats in a line of metrics.jsonl, each under the name of its curve."""
    scalars = {f"{record['kind']}/{key}": value for key, value in record.items()}
    scalars |= {f"val_errors/{key}": value for key, value in record.get("errors", {}).items()}
    for name, scores in record.get("classes", {}).items():
        scalars |= {f"val_by_class/{name}/{key}": value for key, value in scores.items()}
    return {name: value for name, value in scalars.items() if isinstance(value, float)}


class Summaries:
    """A new event file in `folder`, for a job that starts at `first_step`."""

    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads the files in order of name.
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        self._add(0, file_version="brain.Event:2")
        # This tells TensorBoard to drop what a killed job logged after its last checkpoint.
        self._add(first_step, session_log=SessionLog(status=SessionLog.START))

    def add_record(self, record: Mapping[str, Any]) -> None:
        """Adds the numbers in a line of metrics.jsonl."""
        self.add_scalars(scalars_of(record), record["step"])

    def add_scalars(self, scalars: Mapping[str, Any], step: int) -> None:
        values = [
            Summary.Value(tag=tag, simple_value=value)
            for tag, value in scalars.items()
            if isinstance(value, float)
        ]
        self._add(step, summary=Summary(value=values))

    def add_pictures(self, pictures: list[Image], step: int) -> None:
        values = []
        for number, picture in enumerate(pictures, 1):
            encoded = io.BytesIO()
            picture.save(encoded, "JPEG", quality=90)
            image = Summary.Image(
                height=picture.height, width=picture.width, encoded_image_string=encoded.getvalue()
            )
            values.append(Summary.Value(tag=f"detections/{number}", image=image))
        self._add(step, summary=Summary(value=values))

    def _add(self, step: int, **content: Any) -> None:
        # TensorBoard's own writer uses a thread, on which a full disk would go unseen.
        event = Event(wall_time=time.time(), step=step, **content)
        with self._path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())
