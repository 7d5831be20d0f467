"""Runs two commands in turn, so that a machine's changing speed hits both alike."""

import json
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}
HOROVODRUN = ["horovodrun", "-np", "2"]
MPIRUN = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "-np", "2"]
BENCHMARK = [sys.executable, "-m", "hvd_detect.benchmark", "--json"]
TRAIN = [sys.executable, "-m", "hvd_detect.train"]


def output_of(command: Sequence[object], **variables: str) -> str:
    words = list(map(str, command))
    done = subprocess.run(words, env=ENVIRONMENT | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def last_json(printed: str) -> dict:
    return json.loads(re.findall(r"\{.*\}", printed)[-1])


def compare(
    title: str, first: Callable[[], float], second: Callable[[], float], rounds: int
) -> None:
    """Every other round, the second goes first."""
    pairs = [(second(), first())[::-1] if n % 2 else (first(), second()) for n in range(rounds)]
    ours, theirs = zip(*pairs, strict=True)
    ratios = [a / b for a, b in pairs]
    print(f"{title}: {spread(ours)} against {spread(theirs)}; ratio {spread(ratios)}", flush=True)


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"
