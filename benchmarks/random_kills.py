"""Kills a random rank of each of 20 runs at a random moment, and resumes the run to its end.

python -m benchmarks.random_kills [RUNS]
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from hvd_detect.runs.checkpoints import saved_steps
from tests.launching import JOBS, environment, mpirun, records, train_arguments, weights
from tests.sample_data import write_coco

STEPS = 30


def main(runs: int, folder: Path) -> None:
    data, chance = write_coco(folder / "data", [(48, 64)] * 100), random.Random(0)

    def launch(*names: int | str) -> subprocess.Popen[bytes]:
        """A launch is slow, so each finishes one run and starts the next."""
        settings = f"train.steps={STEPS}", "train.checkpoint_every=2", "train.keep_checkpoints=2"
        jobs = [["train", *train_arguments(data, folder / str(name), *settings)] for name in names]
        command = [*map(str, mpirun(2)), *JOBS, json.dumps(jobs)]
        quiet = subprocess.DEVNULL
        return subprocess.Popen(command, env=environment(), stdout=quiet, stderr=quiet)

    before: int | str = "unbroken"
    moments = []
    for number in range(runs):
        run, job = folder / str(number), launch(before, number)
        step, rank, saving = chance.randrange(STEPS - 8), chance.randrange(2), number % 3 == 0
        while not (run.exists() and len(_lines(run)) >= step):
            assert job.poll() is None, f"run {before} did not resume"
            time.sleep(0.005)
        ranks = psutil.Process(job.pid).children()
        victim = next(p for p in ranks if p.environ()["OMPI_COMM_WORLD_RANK"] == str(rank))
        partial = run / "checkpoints" / ".partial"
        time.sleep(0 if saving else chance.uniform(0, 0.15))
        while saving and not partial.exists() and job.poll() is None:
            time.sleep(0.0002)
        victim.kill()
        assert job.wait() != 0
        moments.append(
            f"rank {rank} killed after step {len(_lines(run)):2}{', in a save' * saving}; "
            f"last checkpoint {max(saved_steps(run), default=0):2}"
            f"{', and half of one' * partial.exists()}"
        )
        before = number
    assert launch(before).wait() == 0

    expected = weights(folder / "unbroken", STEPS)
    for number, moment in enumerate(moments):
        found = weights(folder / str(number), STEPS)
        error = max(np.abs(found[name] - expected[name]).max() for name in expected)
        whole = [line["step"] for line in records(folder / str(number))] == [*range(1, STEPS + 1)]
        print(f"{number + 1:2}  largest difference {error:g}  each step once: {whole}  {moment}")


def _lines(run: Path) -> list[str]:
    path = run / "metrics.jsonl"
    return path.read_text().splitlines() if path.exists() else []


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]) if sys.argv[1:] else 20, Path(scratch))
