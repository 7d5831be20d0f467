"""The files that `predict` writes, and how it knows them for its own."""

import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

from PIL import Image

from hvd_detect.data.files.text_files import start_of
from hvd_detect.evaluation.predictions import Prediction
from hvd_detect.runs.checkpoints import State
from hvd_detect.system.output_files import MARK, is_marked, refuse_to_replace

LISTING, PICTURES, VIDEOS, LABELS = "detections.json", "pictures", "videos", "labels"
# Lies among the labels that we draft.
NOTICE = "README.md"
_QUALITY, _TOP_CLASSES = 90, 5
# JSON has no place for a mark, so a listing is known by how it starts.
_STARTS = '[\n {"file_name": ', "[\n \n]"


class Listing:
    """Writes detections.json as it grows, since a long video's may not fit in memory."""

    def __init__(self, file: TextIO, state: State) -> None:
        self._file, self._state, self.count = file, state, 0
        file.write("[\n ")

    def add(self, source: dict[str, Any], found: Prediction) -> None:
        """`source` names the image, or the video and its frame."""
        is_classifier = self._state.targets == "classes"
        limit = min(_TOP_CLASSES, self._state.config.model.detections.limit)
        for slot, score in enumerate(found.scores[: limit if is_classifier else None].tolist()):
            entry = source | {"category": self._state.classes[found.labels[slot]]}
            entry["score"] = round(score, 5)
            if not is_classifier:
                x0, y0, x1, y1 = found.boxes[slot].tolist()
                entry["bbox"] = [round(x, 2) for x in (x0, y0, x1 - x0, y1 - y0)]
            if found.keypoints is not None:
                entry["keypoints"] = found.keypoints[slot].astype(float).round(2).ravel().tolist()
            if found.masks:
                rle = found.masks[slot]
                entry["segmentation"] = rle | {"counts": rle["counts"].decode()}
            self._file.write((",\n " if self.count else "") + json.dumps(entry))
            self.count += 1

    def finish(self) -> None:
        self._file.write("\n]\n")


def encoded(picture: Image.Image) -> bytes:
    picture.save(content := io.BytesIO(), "JPEG", quality=_QUALITY, comment=MARK)
    return content.getvalue()


def unique_names(images: Sequence[str], suffix: str) -> list[str]:
    names: dict[str, str] = {}
    for image in images:
        name = Path(image).stem + suffix
        while name.casefold() in names:
            name = f"{Path(name).stem}-{len(names) + 1}{suffix}"
        names[name.casefold()] = name
    return list(names.values())


def is_in_drafts(folder: Path, root: Path) -> bool:
    """Whether it holds the copies beside labels that we drafted, somewhere below `root`."""
    above = [x for x in folder.parents[:2] if x != root and x.is_relative_to(root)]
    return any(x.name == LABELS and is_marked(x / NOTICE) for x in above)


def refuse_other_files(output: Path, pictures: Sequence[str], videos: Sequence[str]) -> None:
    refuse_to_replace([output / LISTING], "--output", lambda x: start_of(x).startswith(_STARTS))
    refuse_to_replace([output / PICTURES / name for name in pictures], "--output")
    refuse_to_replace([output / VIDEOS / name for name in videos], "--output")
