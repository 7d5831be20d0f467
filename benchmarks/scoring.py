"""Our scorer beside pycocotools, each from the two files to the twelve numbers.

    python -m benchmarks.scoring [--rounds N]

Then our memory on 20,000 images of 1,200 classes. Each image has 100 detections.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.in_turn import compare
from hvd_detect.evaluation.results_file import score_results
from tests.evaluation.test_against_pycocotools import by_pycocotools, generated, twelve
from tests.sample_data import write_json


def write(folder: Path, images: int, classes: int) -> tuple[Path, Path]:
    data, results = generated(0, images, classes, objects=15, detections=100, grid=2)
    return write_json(folder / "data.json", data), write_json(folder / "results.json", results)


def speed(folder: Path, rounds: int) -> None:
    (data, results), numbers = write(folder, 5000, 80), {}

    def timed(name: str) -> float:
        started = time.process_time()
        if name == "ours":
            numbers[name] = twelve(score_results(results, str(data), 100), "bbox")
        else:
            numbers[name] = by_pycocotools(data, results, "bbox")
        return time.process_time() - started

    title = "5,000 images of 80 classes, CPU seconds of pycocotools and of ours"
    compare(title, lambda: timed("theirs"), lambda: timed("ours"), rounds)
    print(f"the twelve numbers differ by {abs(np.subtract(*numbers.values())).max():.1g}")


def memory(folder: Path) -> None:
    # In processes of their own, since a child's peak starts at its parent's.
    subprocess.run([sys.executable, "-m", __spec__.name, f"--write={folder}"], check=True)
    flags = f"--results={folder / 'results.json'}", f"--data={folder / 'data.json'}", "--json"
    command = [sys.executable, "-m", "hvd_detect.evaluate", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        score = json.loads(process.stdout.read())["bbox/AP"]
        usage = os.wait4(process.pid, 0)[2]
    cost = f"{usage.ru_maxrss / 1e3:.0f} MB and {usage.ru_utime + usage.ru_stime:.0f} s"
    print(f"20,000 images of 1,200 classes: {cost} for evaluate --results (AP {score:.3f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write:
        write(options.write, 20_000, 1200)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            memory(Path(scratch))
            speed(Path(scratch), options.rounds)
