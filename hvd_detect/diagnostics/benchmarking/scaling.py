"""Launches a benchmark on several numbers of ranks, and plots how its speed grows."""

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
from hvd_detect.system.output_files import MARK, drafting, refuse_to_replace

# horovodrun starts each line of a rank's output with a tag such as "[0]<stdout>:".
_RANK_TAG = re.compile(r"^\[\d+\]<std\w+>:", re.M)
# `console.error` indents a message's further lines by this much.
_ERROR_INDENT = " " * len("error: ")


def measure(
    command: Sequence[str], ranks: str, plot: Path, holds_batch: bool = False
) -> list[Timing]:
    """Times the command on each number of ranks in a list such as "1,2,4", the fewest first.

    With `holds_batch`, every job takes the global batch of the largest. `plot` is only checked, so
    that a wrong path shows before the long wait.
    """
    *smaller_sizes, largest_size = _parse_sizes(ranks)
    _check_plot_path(plot)
    if largest_size > 1 and importlib.util.find_spec("horovod") is None:
        raise InputError("--ranks needs Horovod. Run: python -m hvd_detect.build_horovod")
    # A rank gets the same number of cores in every job, just as it always gets one GPU.
    cores = max(1, len(os.sched_getaffinity(0)) // largest_size)

    largest = _launch(command, largest_size, cores)
    if holds_batch:
        command = [word for word in command if not word.startswith("train.batch_per_rank=")]
        command.append(f"train.global_batch={largest['global_batch']}")
    timings = [_launch(command, size, cores) for size in smaller_sizes]
    timings.append(largest)

    for timing in timings:
        timing["efficiency"] = _speed_per_rank(timing) / _speed_per_rank(timings[0])
    return timings


def _speed_per_rank(timing: Timing) -> float:
    return timing["images_per_second"] / timing["ranks"]


def _parse_sizes(ranks: str) -> list[int]:
    words = ranks.replace(",", " ").split()
    if not words or not all(re.fullmatch("[1-9][0-9]{0,3}", word) for word in words):
        raise InputError(f'--ranks takes numbers from 1, such as 1,2,4, not "{ranks}".')
    return sorted(set(map(int, words)))


def _check_plot_path(plot: Path) -> None:
    if plot.suffix.lower() not in (".png", ".svg", ".pdf") or not os.access(plot.parent, os.W_OK):
        raise InputError(f"--plot {plot} must be a .png, .svg or .pdf, in a folder that is there.")
    refuse_to_replace([plot], "--plot")


def draw(timings: Sequence[Timing], plot: Path) -> None:
    """Plots the speed against the number of ranks, beside what perfect scaling would give."""
    ranks = [timing["ranks"] for timing in timings]
    speeds = [timing["images_per_second"] for timing in timings]
    ideal_speeds = [count * _speed_per_rank(timings[0]) for count in ranks]
    model_title, _, _ = timings[0]["setup"].partition(", on ")

    figure = Figure((7, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(ranks, ideal_speeds, "--", color="grey", label="ideal")
    axes.plot(ranks, speeds, "o-", label="measured, with its efficiency")
    for timing in timings:
        point = (timing["ranks"], timing["images_per_second"])
        label = f"{timing['efficiency']:.0%}"
        axes.annotate(label, point, xytext=(-6, -16), textcoords="offset points")
    axes.set(xlabel="ranks", ylabel="images per second", xticks=ranks, ylim=(0, None))
    axes.set_title(model_title, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    with drafting(plot) as draft:
        figure.savefig(draft, dpi=120, metadata={"Title": MARK})


def _launch(command: Sequence[str], size: int, cores: int) -> Timing:
    """Runs the command on `size` ranks, and passes on its warnings or its error."""
    print(f"timing {console.counted(size, 'rank')} ...", file=sys.stderr, flush=True)
    if size > 1:
        # Gloo is in every build. NCCL carries the gradients under any launcher.
        launcher = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "-np", str(size)]
        command = [*launcher, *command]
    job = subprocess.run(
        [*command, "--json"],
        env=os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3", "HVD_DETECT_THREADS": str(cores)},
        capture_output=True,
        text=True,
        errors="replace",
    )
    stdout = _RANK_TAG.sub("", job.stdout)
    stderr = _RANK_TAG.sub("", job.stderr)
    if job.returncode:
        message = f"on {size} rank(s): {_cause_of_failure(stderr)}"
        # horovodrun passes on a rank's status only in words.
        if job.returncode == InputError.exit_status or "Exit code: 2" in stderr:
            raise InputError(message)
        raise RunError(message)
    for warning in re.findall(r"^warning: (.*)", stderr, re.M):
        # The smaller jobs leave GPUs idle on purpose.
        if "will be idle. Start one rank" not in warning:
            console.warn(warning)
    return json.loads(stdout.splitlines()[-1])


def _cause_of_failure(stderr: str) -> str:
    """Returns a failed job's error message, or else the end of what it printed."""
    explained = re.search(rf"^error: (.*(?:\n{_ERROR_INDENT}.*)*)", stderr, re.M)
    if explained is None:
        return stderr[-3000:]
    return explained[1].replace(f"\n{_ERROR_INDENT}", "\n")
