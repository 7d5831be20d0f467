"""Scores a run on its validation images, and in tiles on the same images pasted four by four.

python -m benchmarks.tiles RUN
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from hvd_detect import api
from hvd_detect.data.images import load_picture
from hvd_detect.data.outlines import to_rle


def write_pasted(split, folder, across=4):
    """A COCO folder. Each image lies at the top left of a grey cell that holds any of them."""
    folder.mkdir()
    cell = split.examples.sizes.max(axis=0)
    height, width = (cell * across).tolist()
    images, objects = [], []
    for start in range(0, len(split.examples), across**2):
        large = Image.new("RGB", (width, height), (114,) * 3)
        for place, index in enumerate(range(start, min(start + across**2, len(split.examples)))):
            example, (y, x) = split.examples[index], (cell * divmod(place, across)).tolist()
            large.paste(load_picture(example), (x, y))
            for slot, outline in enumerate(example.outlines()):
                x0, y0, x1, y1 = example.boxes[slot].tolist()
                entry = {
                    "id": len(objects),
                    "image_id": start,
                    "iscrowd": int(example.ignored[slot]),
                }
                entry |= {"category_id": int(example.labels[slot])}
                entry |= {"bbox": [x + x0, y + y0, x1 - x0, y1 - y0]}
                if outline:
                    mask = np.zeros((height, width), np.uint8, order="F")
                    own = coco_mask.decode(to_rle(outline, example.size))
                    mask[y : y + example.size[0], x : x + example.size[1]] = own
                    counts = coco_mask.encode(mask)["counts"].decode()
                    entry["segmentation"] = {"size": [height, width], "counts": counts}
                objects.append(entry)
        large.save(folder / f"{start}.png", compress_level=1)
        images.append({"id": start, "file_name": f"{start}.png", "height": height, "width": width})
    categories = [{"id": label, "name": name} for label, name in enumerate(split.classes)]
    content = {"images": images, "annotations": objects, "categories": categories}
    (folder / "annotations.json").write_text(json.dumps(content))


def main(run):
    alone = api.evaluate(run)
    from hvd_detect.data.dataset import load_for_scoring
    from hvd_detect.runs.stored_model import StoredModel

    state = StoredModel.of(Path(run)).state
    split = load_for_scoring(state.config.data, None, state.data_state, state.targets)
    side = int(split.examples.sizes.max())
    with tempfile.TemporaryDirectory() as scratch:
        write_pasted(split, large := Path(scratch, "large"))
        rows = {"single images": alone, "pasted, shrunk": api.evaluate(run, large)}
        rows[f"pasted, --tile {side}"] = api.evaluate(run, large, {"data.tile": side})
    for name, scores in rows.items():
        keys = [key for key in ("bbox/AP", "bbox/AP50", "segm/AP") if key in scores]
        print(f"{name:22}", *(f"{key} {scores[key]:.3f}" for key in keys), sep="  ")


if __name__ == "__main__":
    main(sys.argv[1])
