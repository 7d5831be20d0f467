"""The loader at COCO's size, with each recipe's augmentation, on one core.

    taskset --cpu-list 0 python -m benchmarks.loader COCO

It also gives the part of that time in which Python runs, since only one thread of a rank can.
"""

import sys
import time

from hvd_detect.distributed.startup import start_world
from hvd_detect.training.planning.request import make_request

AUTO = ["data.stretch=true", "data.size=640", "data.short_side=640", "data.augment.mosaic=0.8"]
AUTO += ["data.augment.scale=[0.75,1.25]", "data.augment.colour=0.2"]
RECIPES = {
    "retinanet_r50_coco": ["retinanet_r50_coco"],
    "mask_rcnn_r50_coco": ["mask_rcnn_r50_coco"],
    "auto, with mosaics at 640 px": ["retinanet_r50_coco", *AUTO],
}
SECONDS, IMAGES = 6, 2


def main(data: str) -> None:
    world = start_world()
    from hvd_detect.data.loading.fetching import Fetcher
    from hvd_detect.data.transforms.chain import Transforms
    from hvd_detect.training.feed import Feed
    from hvd_detect.training.planning.plan import make_plan

    in_python = [0.0]

    def timed(function):
        def run(*arguments):
            started, result = time.thread_time(), function(*arguments)
            in_python[0] += time.thread_time() - started
            return result

        return run

    Fetcher._fetch_batch, Transforms.__call__ = map(
        timed, (Fetcher._fetch_batch, Transforms.__call__)
    )
    for title, (config, *settings) in RECIPES.items():
        settings += ["train.steps=100000", "train.eval_every=0", "model.weights=none"]
        plan = make_plan(make_request(config, data, None, "unwritten", settings), world.placements)
        batches = Feed(plan, 0).batches(IMAGES, threads=1)
        next(batches)
        started, count, in_python[0] = time.perf_counter(), 0, 0.0
        while (seconds := time.perf_counter() - started) < SECONDS:
            count += len(next(batches).batch.images)
        python = 1000 * in_python[0] / count
        print(f"{title}: {count / seconds:.0f} images/s, {python:.1f} ms each in Python")


if __name__ == "__main__":
    main(sys.argv[1])
