"""Writes a dataset as COCO or as the Object Detection API's TFRecords."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from hvd_detect.data.example import Example, Skeleton, Split
from hvd_detect.data.files.record_files import Record, framed
from hvd_detect.data.formats.label_map import label_map_text
from hvd_detect.data.images import (
    UPRIGHT,
    as_png,
    encoded_image,
    load_picture,
    stored_bytes,
    usual_suffix,
)
from hvd_detect.data.keypoints import mirrored_by_name
from hvd_detect.data.outlines import Outline, to_rle
from hvd_detect.system import console
from hvd_detect.system.quiet_tensorflow import tensorflow

_IMAGES_PER_SHARD = 1000


def write_coco(splits: Mapping[str, Split], folder: Path) -> None:
    """The official layout. All splits have the same classes and ids."""
    (folder / "annotations").mkdir()
    for name, split in splits.items():
        (folder / name).mkdir()
        # Of several ids for a name, Roboflow uses the last.
        id_of = {label: _json_id(id) for id, label in split.label_of_id.items()}
        images, annotations, taken = list[dict[str, Any]](), list[str](), set()
        for example in split.examples:
            content = stored_bytes(example)
            file = _file_name(example, content)
            while file.casefold() in taken:
                file = f"{len(images)}-{file}"
            taken.add(file.casefold())
            (folder / name / file).write_bytes(content)
            id, (height, width) = _json_id(example.id), example.size
            images.append({"id": id, "file_name": file, "height": height, "width": width})
            for slot, outline in enumerate(example.outlines()):
                entry = {"id": len(annotations) + 1, "image_id": id}
                entry["category_id"] = id_of[example.labels[slot]]
                annotations.append(json.dumps(entry | _coco_object(example, slot, outline)))
        categories = [
            {"id": _json_id(id), "name": split.classes[n], **_coco_skeleton(split.skeleton)}
            for id, n in split.label_of_id.items()
        ]
        with (folder / "annotations" / f"instances_{name}.json").open("w") as target:
            start = json.dumps({"info": {}, "categories": categories, "images": images})
            target.write(start[:-1] + ', "annotations": [\n' + ",\n".join(annotations) + "]}\n")


def write_records(splits: Mapping[str, Split], folder: Path, shards: int | None) -> None:
    ids = _label_map_ids(next(iter(splits.values())))
    for name, split in splits.items():
        count = min(
            shards or math.ceil(len(split.examples) / _IMAGES_PER_SHARD), len(split.examples)
        )
        for shard, indices in enumerate(np.array_split(np.arange(len(split.examples)), count)):
            with (folder / f"{name}.record-{shard:05d}-of-{count:05d}").open("wb") as target:
                for index in indices:
                    target.write(framed(_record(split, split.examples[index], ids)))
    names = dict(zip(ids, split.classes, strict=True))
    (folder / "label_map.pbtxt").write_text(
        label_map_text(names, split.skeleton.names), encoding="utf-8"
    )
    if split.skeleton.mirrored not in ((), mirrored_by_name(split.skeleton.names)):
        twins = ",".join(map(str, split.skeleton.mirrored))
        console.warn(
            f"records cannot say what a flip swaps. Train with model.keypoints.mirrored=[{twins}]."
        )


def _coco_skeleton(skeleton: Skeleton) -> dict[str, Any]:
    if not skeleton.names:
        return {}
    entry = {
        "keypoints": skeleton.names,
        "skeleton": (np.reshape(skeleton.edges, (-1, 2)) + 1).tolist(),
    }
    # COCO has no field for this, so it gets YOLO's.
    return entry | ({"flip_idx": skeleton.mirrored} if skeleton.mirrored else {})


def _json_id(id: str) -> int | str:
    return int(id) if re.fullmatch("0|[1-9][0-9]{0,17}", id) else id


def _file_name(example: Example, content: bytes) -> str:
    image = example.image
    if isinstance(image, Path):
        return image.name
    # A record's name is anyone's text: it must not lead out of the folder.
    given = PureWindowsPath(image.image_name if isinstance(image, Record) else example.id)
    stem = re.sub(r"[^\w. -]", "_", given.stem).lstrip(".")[:60] or "image"
    usual = usual_suffix(example, content)
    return stem + (given.suffix if given.suffix.lower() in (usual, ".jpeg") else usual)


def _coco_object(example: Example, slot: int, outline: Outline | None) -> dict[str, Any]:
    x0, y0, x1, y1 = example.boxes[slot].tolist()
    entry = {
        "bbox": [x0, y0, round(x1 - x0, 9), round(y1 - y0, 9)],
        "area": float(example.areas[slot]),
        "iscrowd": int(example.crowd[slot]),
    }
    if example.difficult[slot]:
        entry["difficult"] = 1
    if len(points := example.keypoints[slot]):
        marks = ((round(x, 2), round(y, 2), int(seen)) for x, y, seen in points.tolist())
        entry["keypoints"] = [value for mark in marks for value in mark]
        entry["num_keypoints"] = int((points[:, 2] > 0).sum())
    if isinstance(outline, dict):
        entry["segmentation"] = {"size": example.size, "counts": outline["counts"].decode()}
    elif outline:
        entry["segmentation"] = [polygon.tolist() for polygon in outline]
    return entry


def _label_map_ids(split: Split) -> list[int]:
    """Each class's id: the data's own, if a label map can hold them."""
    given_ids = [_json_id(id) for id in split.label_of_id]
    numbers = [id for id in given_ids if isinstance(id, int) and 0 < id < 2**31]
    if len(numbers) == len(given_ids) == len(split.classes):
        return [id for _, id in sorted(zip(split.label_of_id.values(), numbers, strict=True))]
    console.warn("a label map needs one id for each class, from 1, so the classes are renumbered.")
    return list(range(1, len(split.classes) + 1))


def _record(split: Split, example: Example, ids: list[int]) -> bytes:
    content, orientation = encoded_image(example)
    if orientation != UPRIGHT:
        # The Object Detection API reads no EXIF.
        content = as_png(load_picture(example))
    fractions = (example.boxes / (example.size[::-1] * 2)).T.tolist()
    texts = {
        "filename": [_file_name(example, content)],
        "source_id": [example.id],
        "key/sha256": [hashlib.sha256(content).hexdigest()],
        "format": ["png" if content.startswith(b"\x89PNG") else "jpeg"],
        "object/class/text": [split.classes[label] for label in example.labels],
    }
    wholes = {
        "height": example.size[:1],
        "width": example.size[1:],
        "object/class/label": [ids[label] for label in example.labels],
        "object/is_crowd": example.crowd.astype(int).tolist(),
        "object/difficult": example.difficult.astype(int).tolist(),
    }
    corners = (f"object/bbox/{corner}" for corner in ("xmin", "ymin", "xmax", "ymax"))
    reals = dict(zip(corners, fractions, strict=True)) | {"object/area": example.areas.tolist()}
    if names := split.skeleton.names:
        x, y, seen = (example.keypoints / [*example.size[::-1], 1]).reshape(-1, 3).T
        reals |= {"object/keypoint/x": x.tolist(), "object/keypoint/y": y.tolist()}
        wholes["object/keypoint/visibility"] = seen.astype(int).tolist()
        wholes["object/keypoint/num"] = (example.keypoints[..., 2] > 0).sum(axis=1).tolist()
        texts["object/keypoint/text"] = list(names) * len(example.labels)
    blobs = {key: [text.encode(errors="replace") for text in each] for key, each in texts.items()}
    blobs["encoded"] = [content]
    if any(outlines := example.outlines()):
        blobs["object/mask"] = [_mask_png(outline, example.size) for outline in outlines]
    message = tensorflow().train.Example()
    for kind, features in (("bytes", blobs), ("int64", wholes), ("float", reals)):
        for key, values in features.items():
            getattr(message.features.feature[f"image/{key}"], f"{kind}_list").value.extend(values)
    return message.SerializeToString(deterministic=True)


def _mask_png(outline: Outline | None, size: tuple[int, int]) -> bytes:
    pixels = coco_mask.decode(to_rle(outline, size)) if outline else np.zeros(size, np.uint8)
    return as_png(Image.fromarray(pixels), effort=3)
