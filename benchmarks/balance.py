"""Throughput with and without train.balance, with rank 1 at half speed.

horovodrun -np 2 python -m benchmarks.balance
"""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from hvd_detect.distributed.startup import start_world
from hvd_detect.training.planning.request import make_request

STEPS, WINDOW = 40, 10


def main(folder: Path) -> None:
    world = start_world()
    from hvd_detect.runs.folder import read_records
    from hvd_detect.training.job import train
    from hvd_detect.training.step.graph import StepGraph

    launch, computed_for = StepGraph.launch, [0.0]

    def at_half_speed(self: StepGraph, inputs: Any, timed: bool) -> Any:
        time.sleep(computed_for[0])
        compiling, started = self.must_compile(inputs, timed), time.time()
        result = launch(self, inputs, timed)
        computed_for[0] = 0 if compiling else float(result.clocks.computed) - started
        return result

    if world.rank == 1:
        StepGraph.launch = at_half_speed
    settings = ["train.global_batch=24", f"train.steps={STEPS}", f"train.log_every={WINDOW}"]
    settings += ["train.eval_every=0", "data.size=96"]
    speeds: dict[bool, list[float]] = {False: [], True: []}
    for turn, on in enumerate((False, True, True, False)):
        run = world.broadcast(folder / str(turn))
        train(make_request(None, None, None, str(run), [*settings, f"train.balance={on}"]), world)
        # The first window measures the ranks, and compiles the new shares.
        lines = [line for line in read_records(run) if line["step"] > WINDOW]
        speeds[on] += [line["images_per_second"] for line in lines]
    if world.is_chief:
        without, balanced = map(statistics.median, speeds.values())
        print(f"median images/s: {without:.1f} without, {balanced:.1f} with")
        print(f"ratio: {balanced / without:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
