"""Time and memory for annotations of COCO's size, and for a 5 GB TFRecord.

python -m benchmarks.large_data [coco] [records]
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from hvd_detect.distributed.startup import start_world

IMAGES, BOXES = 118_000, 860_000
SIZE = HEIGHT, WIDTH = 480, 640


def write_coco(folder: Path, share: float) -> None:
    """Polygons have 12 to 40 corners, in hundredths of a pixel. The images are hard links."""
    random, images = np.random.default_rng(0), round(IMAGES * share)
    (folder / "images").mkdir(parents=True)
    for index in range(images):
        path = folder / "images" / f"{index:012d}.jpg"
        if index % 50_000 == 0:
            Image.effect_noise((WIDTH // 4, HEIGHT // 4), 50).resize(SIZE[::-1]).convert(
                "RGB"
            ).save(first := path)
        else:
            path.hardlink_to(first)
    shapes = []
    for _ in range(5000):
        points = random.uniform(0, 200, (random.integers(12, 41), 2)) + random.uniform(0, 250, 2)
        box = np.r_[points.min(0), np.ptp(points, axis=0)].round(2).tolist()
        polygon = points.round(2).ravel().tolist()
        entry = {"segmentation": [polygon], "area": box[2] * box[3] / 2, "iscrowd": 0, "bbox": box}
        shapes.append(json.dumps(entry, separators=(",", ":"))[:-1])
    listed = [
        {"id": n, "file_name": f"{n:012d}.jpg", "height": HEIGHT, "width": WIDTH}
        for n in range(images)
    ]
    categories = [{"id": n, "name": f"class {n}"} for n in range(80)]
    with (folder / "annotations.json").open("w") as file:
        file.write(
            json.dumps({"images": listed, "categories": categories})[:-1] + ',"annotations":['
        )
        for n, image in enumerate(random.integers(images, size=round(BOXES * share)).tolist()):
            rest = f'"image_id":{image},"category_id":{n % 80},"id":{n}'
            file.write(f"{',' * (n > 0)}{shapes[n % 5000]},{rest}}}")
        file.write("]}")


def write_records(folder: Path, gigabytes: float) -> None:
    from hvd_detect.data.files.record_files import framed
    from hvd_detect.system.quiet_tensorflow import tensorflow

    folder.mkdir()
    Image.effect_noise(SIZE[::-1], 20).convert("RGB").save(folder / "one.jpg", quality=90)
    message = tensorflow().train.Example()
    features = message.features.feature
    features["image/encoded"].bytes_list.value.append((folder / "one.jpg").read_bytes())
    features["image/object/class/text"].bytes_list.value.extend([b"cat"] * 7)
    for key, value in {"xmin": 0.1, "ymin": 0.1, "xmax": 0.6, "ymax": 0.6}.items():
        features[f"image/object/bbox/{key}"].float_list.value.extend([value] * 7)
    for key, value in {"height": HEIGHT, "width": WIDTH}.items():
        features[f"image/{key}"].int64_list.value.append(value)
    record = framed(message.SerializeToString())
    with (folder / "train.record").open("wb") as file:
        for _ in range(round(gigabytes * 1e9 / len(record))):
            file.write(record)


def measure(path: str, masks: bool, batches: int) -> None:
    """In a process of its own, from the end of the imports, as train does it."""
    world = start_world()
    from hvd_detect.training.feed import Feed
    from hvd_detect.training.planning.plan import make_plan
    from hvd_detect.training.planning.request import make_request
    from hvd_detect.training.preflight import check_images

    def megabytes() -> float:
        """Without the libraries' pages, which the system takes back when it needs room."""
        memory = psutil.Process().memory_info()
        return (memory.rss - memory.shared) / 1e6 - before

    before = 0.0
    before, resident = megabytes(), psutil.Process().memory_info().rss / 1e6
    started = time.perf_counter()
    overrides = [f"model.type={'mask_rcnn' if masks else 'retinanet'}", "data.size=320"]
    request = make_request(None, path, None, f"{path}/run", overrides)
    plan = world.from_chief(lambda: make_plan(request, world.placements))
    check_images(plan.dataset, world)
    held, loaded = megabytes(), Feed(plan, world.rank).batches(4, world.placement.threads)
    next(loaded)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6 - resident
    line = f"  rank {world.rank}: first batch {time.perf_counter() - started:5.1f} s, "
    line += f"index {held:4.0f} MB, peak {peak:4.0f} MB"
    for _ in range(3 if batches else 0):
        for _ in range(batches):
            next(loaded)
        line += f"; {4 * batches} images on: {megabytes():.0f} MB"
    print(line, flush=True)


def main(parts: list[str], folder: Path) -> None:
    def run(title: str, path: Path, masks: bool, batches: int = 0, ranks: int = 1) -> None:
        print(title, flush=True)
        launcher = ["mpirun", "--allow-run-as-root", "-np", str(ranks)] * (ranks > 1)
        code = (
            f"from benchmarks.large_data import measure; measure({str(path)!r}, {masks}, {batches})"
        )
        variables = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
        done = subprocess.run(
            [*launcher, sys.executable, "-c", code],
            env=variables,
            stderr=subprocess.PIPE,
            text=True,
        )
        assert done.returncode == 0, done.stderr

    for share in (0.1, 1.0) if "coco" in parts else ():
        write_coco(data := folder / f"coco-{share}", share)
        size = (data / "annotations.json").stat().st_size / 1e6
        run(f"{share:.0%} of COCO ({size:.0f} MB of JSON), with masks", data, True)
        run("the same, cached", data, True)
        if share == 1:
            run("cached, without masks", data, False)
            run("cached, with masks, on 2 ranks", data, True, ranks=2)
    for gigabytes in (0.5, 5) if "records" in parts else ():
        write_records(data := folder / f"records-{gigabytes}", gigabytes)
        run(f"a TFRecord of {gigabytes} GB", data, False, batches=200)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1:] or ["coco", "records"], Path(scratch))
