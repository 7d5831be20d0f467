"""Launches a benchmark on several numbers of ranks, and compares them."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from hvd_detect.diagnostics.benchmarking.tables import Timing
from hvd_detect.errors import InputError, RunError
from hvd_detect.system import console
from hvd_detect.system.output_files import MARK, refuse_to_replace

_TAG = re.compile(r"^\[\d+\]<std\w+>:", re.M)


def measure(
    command: Sequence[str], ranks: str, plot: Path, holds_batch: bool = False
) -> list[Timing]:
    """Times each number of ranks. With `holds_batch`, all take the global batch of the largest."""
    words = ranks.replace(",", " ").split()
    if not words or not all(re.fullmatch("[1-9][0-9]{0,3}", word) for word in words):
        raise InputError(f'--ranks takes numbers from 1, such as 1,2,4, not "{ranks}".')
    sizes = sorted(set(map(int, words)))
    if plot.suffix.lower() not in (".png", ".svg", ".pdf") or not os.access(plot.parent, os.W_OK):
        raise InputError(f"--plot {plot} must be a .png, .svg or .pdf, in a folder that is there.")
    refuse_to_replace([plot], "--plot")
    if sizes[-1] > 1 and importlib.util.find_spec("horovod") is None:
        raise InputError("--ranks needs Horovod. Run: python -m hvd_detect.build_horovod")
    # On CPUs, a rank must have as many cores at each size, as it has one GPU at each.
    cores = max(1, len(os.sched_getaffinity(0)) // sizes[-1])
    largest = _launch(command, sizes[-1], cores)
    if holds_batch:
        command = [x for x in command if not x.startswith("train.batch_per_rank=")]
        command.append(f"train.global_batch={largest['global_batch']}")
    timings = [*(_launch(command, size, cores) for size in sizes[:-1]), largest]
    per_rank = timings[0]["images_per_second"] / sizes[0]
    return [x | {"efficiency": x["images_per_second"] / x["ranks"] / per_rank} for x in timings]


def draw(timings: Sequence[Timing], plot: Path) -> None:
    ranks, speeds = ([each[key] for each in timings] for key in ("ranks", "images_per_second"))
    figure = Figure((7, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(ranks, [speeds[0] * n / ranks[0] for n in ranks], "--", color="grey", label="ideal")
    axes.plot(ranks, speeds, "o-", label="measured, with its efficiency")
    for each, point in zip(timings, zip(ranks, speeds, strict=True), strict=True):
        axes.annotate(f"{each['efficiency']:.0%}", point, (-6, -16), textcoords="offset points")
    axes.set(xlabel="ranks", ylabel="images per second", xticks=ranks, ylim=(0, None))
    axes.set_title(timings[0]["setup"].partition(", on ")[0], parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(plot, dpi=120, metadata={"Title": MARK})


def _launch(command: Sequence[str], size: int, cores: int) -> Timing:
    print(f"timing {console.counted(size, 'rank')} ...", file=sys.stderr, flush=True)
    # Gloo is in every build. NCCL carries the gradients under any launcher.
    launcher = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "-np", str(size)]
    done = subprocess.run(
        [*(launcher if size > 1 else []), *command, "--json"],
        env=os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3", "HVD_DETECT_THREADS": str(cores)},
        capture_output=True,
        text=True,
        errors="replace",
    )
    errors = _TAG.sub("", done.stderr)
    if done.returncode:
        explained = re.search(r"^error: (.*(?:\n {7}.*)*)", errors, re.M)
        # horovodrun passes on a rank's status only in words.
        is_input = done.returncode == 2 or "Exit code: 2" in errors
        cause = explained[1].replace("\n       ", "\n") if explained else errors[-3000:]
        raise (InputError if is_input else RunError)(f"on {size} rank(s): {cause}")
    for warning in re.findall(r"^warning: (.*)", errors, re.M):
        if "will be idle. Start one rank" not in warning:
            console.warn(warning)
    return json.loads(_TAG.sub("", done.stdout).splitlines()[-1])
