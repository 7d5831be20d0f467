"""What a step costs the host, on the stand-in for CUDA, whose kernels take no time.

    python -m benchmarks.gpu.host_time [--model NAME] [RANKS ...]

The images have 128 px, so that nothing is left of their own cost. Each rank has one core.
A second measurement, on a slow device, counts how often that runs out of work.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.in_turn import MPIRUN, output_of
from tests.gpu import stand_in

SMALL_IMAGES = ["--data=shapes", "data.stretch=true", "data.size=128", "data.short_side=128"]
# As with pretrained weights, which are not downloaded.
FROZEN = ["model.weights=none", "model.norm=frozen", "model.frozen_stages=2"]
MODELS = {
    "retinanet_r50_coco": ["--config=retinanet_r50_coco"],
    "auto_small": ["--config=auto_small", "model.type=gfl"],
    # The optimizer and the EMA of `auto`, whose own weights would have to be downloaded.
    "dfine_r18_small": [
        "--config=dfine_r18_small",
        "optimizer.type=adamw",
        "optimizer.ema_decay=0.999",
    ],
}


def measure(model: str, ranks: int, folder: Path) -> None:
    output = folder / "steps.json"
    speeds = [[[0, 0], 200], [[2e-4, 1e-9], 12]]
    settings = [*MODELS[model], *SMALL_IMAGES, *FROZEN]
    jobs = [["steps", str(output), speeds, *settings, f"--output={folder / 'run'}"]]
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="retinanet_r50_coco")
    parser.add_argument("ranks", nargs="*", type=int, default=[1, 2])
    options = parser.parse_args()
    for count in options.ranks:
        with tempfile.TemporaryDirectory() as scratch:
            measure(options.model, count, Path(scratch))
