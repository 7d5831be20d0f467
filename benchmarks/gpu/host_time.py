"""What a step costs the host, on the stand-in for CUDA, whose kernels take no time.

    python -m benchmarks.gpu.host_time [RANKS ...]

The model is retinanet_r50_coco, at 128 px so that nothing is left of the images' own cost. Each
rank has one core. A second measurement, on a slow device, counts how often that runs out of work.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.in_turn import MPIRUN, output_of
from tests.gpu import stand_in

MODEL = ["--config=retinanet_r50_coco", "--data=shapes", "model.weights=none", "model.norm=frozen"]
MODEL += ["model.frozen_stages=2", "data.stretch=true", "data.size=128", "data.short_side=128"]


def measure(ranks: int, folder: Path) -> None:
    output, speeds = folder / "steps.json", [[[0, 0], 200], [[2e-4, 1e-9], 12]]
    jobs = [["steps", str(output), speeds, *MODEL, f"--output={folder / 'run'}"]]
    variables = stand_in.variables(ranks) | {"HVD_DETECT_THREADS": "1"}
    variables["PYTHONPATH"] += os.pathsep + str(Path.cwd())
    launcher = [*MPIRUN[:-1], ranks] if ranks > 1 else []
    output_of([*launcher, sys.executable, "-m", "tests.gpu.jobs", json.dumps(jobs)], **variables)
    free, slow = json.loads(output.read_text())
    print(
        f"{ranks} rank(s): {1000 * free['seconds']:.1f} ms, {free['launches']:.0f} launches, "
        f"{free['bytes_to_host']:.0f} bytes to the host; on a slow device, {slow['idle_spells']:g} "
        f"idle spells, and {slow['hidden_all_reduces']:g} all-reduces hidden"
    )


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or (1, 2)):
        with tempfile.TemporaryDirectory() as scratch:
            measure(count, Path(scratch))
