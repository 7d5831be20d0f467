"""Writes detections as a dataset, for a labelling tool in which someone corrects them."""

import shutil
from collections.abc import Mapping
from dataclasses import astuple
from pathlib import Path

import numpy as np
import yaml
from pycocotools import mask as coco_mask

from hvd_detect.data.example import Skeleton, Split
from hvd_detect.data.formats.builder import SplitBuilder
from hvd_detect.data.formats.writers import write_coco
from hvd_detect.errors import InputError
from hvd_detect.evaluation.predictions import Prediction
from hvd_detect.inference.drawing import LEAST_KEYPOINT_SCORE
from hvd_detect.inference.prediction_files import NOTICE, unique_names
from hvd_detect.runs.checkpoints import State
from hvd_detect.system.output_files import MARK

# By an image's path: its upright size, and its detections.
Drafts = Mapping[str, tuple[tuple[int, int], Prediction]]


def refuse_what_cannot_work(folder: Path, state: State) -> None:
    if state.targets == "classes":
        raise InputError("--labels writes boxes, and a classifier has none. Leave it out.")
    if folder.is_symlink() or folder.exists():
        raise InputError(
            f"{folder} exists, and may hold corrections, so it is left untouched. Move it away, "
            "or name another --output."
        )


def write_labels(drafts: Drafts, state: State, format: str, threshold: float, folder: Path) -> None:
    folder.mkdir()
    builder = SplitBuilder(folder)
    names, mirrored, edges, _ = astuple(state.config.model.keypoints)
    builder.skeleton = Skeleton(names or (), edges or (), mirrored or ())
    for path, (size, found) in drafts.items():
        image = builder.add_image(str(len(builder.sizes) + 1), path, size)
        for slot, box in enumerate(found.boxes.astype(float).round(2).tolist()):
            mask = found.masks[slot] if found.masks and coco_mask.area(found.masks[slot]) else None
            area, outline = mask and float(coco_mask.area(mask)), builder.outlines.add(mask)
            builder.add_box(image, slot, box, found.labels[slot], area or 0.0, outline=outline)
            if found.keypoints is not None:
                places, scores = np.split(found.keypoints[slot], [2], axis=1)
                is_inside = ((places >= 0) & (places <= size[::-1])).all(axis=1, keepdims=True)
                is_seen = is_inside & (scores > LEAST_KEYPOINT_SCORE)
                marks = (np.insert(places, 2, 2, axis=1) * is_seen).ravel().tolist()
                builder.add_keypoints(names, marks, (path, ""))
    ids = {str(label + 1): label for label in range(len(state.classes))}
    split = builder.finish(state.classes, ids, lambda *_: ("", ""))
    if format == "coco":
        write_coco({"train": split}, folder)
    else:
        _write_yolo(split, folder)
    (folder / NOTICE).write_text(
        f"Model-labelled, and {MARK}: each detection that scored {threshold:g} or more.\n"
    )


def _write_yolo(split: Split, folder: Path) -> None:
    """Without masks. Ultralytics and CVAT read data.yaml, and LabelImg reads classes.txt."""
    for name in ("images", "labels"):
        (folder / name).mkdir()
    count = len(split.skeleton.names)
    # The first name is kept for the list of classes.
    _, *files = unique_names(["classes", *(each.name for each in split.examples)], ".txt")
    for example, file in zip(split.examples, map(Path, files), strict=True):
        source = Path(example.name)
        shutil.copyfile(source, folder / "images" / file.with_suffix(source.suffix))
        corners = example.boxes.reshape(-1, 2, 2) / example.size[::-1]
        points = (example.keypoints / [*example.size[::-1], 1]).reshape(len(corners), 3 * count)
        sides = corners[:, 1] - corners[:, 0]
        rows = np.column_stack([example.labels, corners.mean(axis=1), sides, points])
        np.savetxt(
            folder / "labels" / file, rows, ["%d", *["%.6f"] * 4, *["%.6f", "%.6f", "%d"] * count]
        )
    names = "".join(" ".join(name.splitlines()) + "\n" for name in split.classes)
    (folder / "labels" / "classes.txt").write_text(names, encoding="utf-8")
    description: dict[str, object] = {"train": "images", "names": dict(enumerate(split.classes))}
    if count:
        description |= {"kpt_shape": [count, 3], "flip_idx": list(split.skeleton.mirrored)}
        description["kpt_names"] = {
            n: list(split.skeleton.names) for n in range(len(split.classes))
        }
    (folder / "data.yaml").write_bytes(yaml.safe_dump(description, allow_unicode=True).encode())
