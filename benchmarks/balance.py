"""Throughput with and without train.balance, with one of two ranks at half speed.

python -m benchmarks.balance

Each rank has a core. A busy loop shares rank 1's, and so takes half of it.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.launching import JOBS, mpirun, records, run

ROUNDS, STEPS, WINDOW = 2, 50, 10


def main(folder: Path) -> None:
    cores = sorted(os.sched_getaffinity(0))[:2]
    turns = [(turn, on) for turn in range(ROUNDS) for on in (False, True)[:: (-1) ** turn]]
    settings = ["train.global_batch=24", f"train.steps={STEPS}", f"train.log_every={WINDOW}"]
    settings += ["train.eval_every=0", "data.size=96"]
    jobs = [
        ["train", f"--output={folder}/{turn}-{on}", f"train.balance={on}", *settings]
        for turn, on in turns
    ]
    pin = f'exec taskset -c $((OMPI_COMM_WORLD_RANK ? {cores[1]} : {cores[0]})) "$@"'
    busy = ["taskset", "-c", str(cores[1]), sys.executable, "-c", "while True: pass"]
    with subprocess.Popen(busy) as rival:
        try:
            printed = run([*mpirun(2), "sh", "-c", pin, "sh", *JOBS, json.dumps(jobs)], seconds=900)
        finally:
            rival.kill()
    print(
        *(line for line in printed.splitlines() if "straggler" in line or "by speed" in line),
        sep="\n",
    )

    speeds: dict[bool, list[float]] = {False: [], True: []}
    for turn, on in turns:
        # The first steps measure the ranks, and compile the new shares.
        lines = [line for line in records(folder / f"{turn}-{on}") if line["step"] > WINDOW]
        speeds[on] += (found := [line["images_per_second"] for line in lines])
        print(f"balance={on!s:5}  images/s: {', '.join(f'{each:.1f}' for each in found)}")
    without, balanced = map(statistics.median, speeds.values())
    print(f"ratio of medians: {balanced / without:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
