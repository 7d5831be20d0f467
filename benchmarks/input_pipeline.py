"""Our input pipeline, with flip and resize, against a bare tf.data decode and resize, in turn.

python -m benchmarks.input_pipeline DATA [SIZE]      DATA is a folder of JPEGs with annotations
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from hvd_detect.config.schema import DataConfig
from hvd_detect.distributed.startup import start_world

BATCH, BATCHES, ROUNDS = 16, 30, 7


def main(data: str, size: int, scratch: Path) -> None:
    world = start_world()
    import tensorflow as tf

    from hvd_detect.data.conversion import convert
    from hvd_detect.data.loading.canvas import fitted_size
    from hvd_detect.training.feed import Feed
    from hvd_detect.training.planning.plan import Plan, make_plan
    from hvd_detect.training.planning.request import make_request

    def plan_for(path: str) -> Plan:
        settings = [f"data.size={size}", f"train.global_batch={BATCH}", "train.steps=100000"]
        settings += ["model.type=retinanet"]
        return make_plan(
            make_request(None, path, None, str(scratch / "run"), settings), world.placements
        )

    convert(DataConfig(path=data), "tfrecord", scratch / "records")
    from_files, from_records = plan_for(data), plan_for(str(scratch / "records"))
    examples, threads = from_files.dataset.train.examples, world.placement.threads
    target = fitted_size(examples[0].size, from_files.config.data)

    def bare(encoded: tf.data.Dataset, read: Callable[[tf.Tensor], tf.Tensor]) -> Iterator[object]:
        def prepare(item: tf.Tensor) -> tf.Tensor:
            return tf.image.resize(tf.io.decode_jpeg(read(item), channels=3), target)

        return iter(encoded.repeat().map(prepare, tf.data.AUTOTUNE).batch(BATCH).prefetch(2))

    def parse(record: tf.Tensor) -> tf.Tensor:
        wanted = {"image/encoded": tf.io.FixedLenFeature([], tf.string)}
        return tf.io.parse_single_example(record, wanted)["image/encoded"]

    shards = sorted(map(str, (scratch / "records").glob("train*")))
    pipelines = {
        ("folder", "ours"): Feed(from_files, 0).batches(BATCH, threads),
        ("folder", "bare"): bare(
            tf.data.Dataset.from_tensor_slices(examples.images), tf.io.read_file
        ),
        ("records", "ours"): Feed(from_records, 0).batches(BATCH, threads),
        ("records", "bare"): bare(tf.data.TFRecordDataset(shards), parse),
    }
    speeds: dict[tuple[str, str], list[float]] = {key: [] for key in pipelines}
    for _ in range(ROUNDS):
        for key, batches in pipelines.items():
            # What was prefetched meanwhile is not timed.
            for _ in range(6):
                next(batches)
            started = time.perf_counter()
            for _ in range(BATCHES):
                next(batches)
            speeds[key].append(BATCH * BATCHES / (time.perf_counter() - started))
    for source in ("folder", "records"):
        ours, theirs = speeds[source, "ours"], speeds[source, "bare"]
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        print(
            f"{source}: {statistics.median(ours):.0f} against {statistics.median(theirs):.0f} "
            f"images/s; ratio {statistics.median(ratios):.2f} "
            f"({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 320, Path(folder))
