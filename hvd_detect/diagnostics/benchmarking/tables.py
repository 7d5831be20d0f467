"""Lays out a benchmark's timings as text. It needs neither TensorFlow nor matplotlib."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hvd_detect.system import console

# The measurements of one job, as `benchmark --json` prints them.
Timing = dict[str, Any]

# These add up to a step. The update is part of the compute.
PARTS = ("input", "compute", "all_reduce")


def step_table(timing: Timing) -> str:
    """Returns a table of where the time of one job's step goes."""

    def duration(part: str) -> str:
        return f"{timing[f'{part}_seconds'] * 1000:.0f} ms, {_share(timing, part):.1%}"

    slowest, fastest = timing["images_per_second_range"]
    speed = f"{timing['images_per_second']:.1f} (single steps: {slowest:.1f} to {fastest:.1f})"
    rows = [
        ("images per second", speed),
        ("a step", f"{timing['step_seconds'] * 1000:.0f} ms"),
        ("- waiting for input", duration("input")),
        ("- compute", f"{duration('compute')} (of which the update: {duration('update')})"),
        ("- all-reduce", duration("all_reduce")),
        ("gradients", f"{timing['gradient_bytes'] / 1e6:.1f} MB"),
        ("peak memory of a rank", _memory(timing)),
    ]
    if loader_speed := timing["loader_images_per_second"]:
        rows.append(("a rank's loader alone", f"{loader_speed:.0f} images per second"))
    return f"{timing['setup']}\n\n{console.table(rows, text_columns=2)}"


def scaling_table(timings: Sequence[Timing], plot: Path) -> str:
    """Returns a table with a row for each number of ranks, and a line that names the plot."""
    rows = [_scaling_row(timing) for timing in timings]
    header = list(rows[0])
    table = console.table([header, *(list(row.values()) for row in rows)], text_columns=0)
    return f"{table}\n\nplot  {plot}"


def _scaling_row(timing: Timing) -> dict[str, str]:
    return {
        "ranks": str(timing["ranks"]),
        "batch": str(timing["global_batch"]),
        "images/s": f"{timing['images_per_second']:.1f}",
        "efficiency": f"{timing['efficiency']:.0%}",
        "input": f"{_share(timing, 'input'):.0%}",
        "compute": f"{_share(timing, 'compute'):.0%}",
        "(update)": f"{_share(timing, 'update'):.0%}",
        "all-reduce": f"{_share(timing, 'all_reduce'):.0%}",
        "peak memory of a rank": _memory(timing),
    }


def _share(timing: Timing, part: str) -> float:
    """Returns the fraction of a step that goes to one of its parts."""
    return timing[f"{part}_seconds"] / timing["step_seconds"]


def _memory(timing: Timing) -> str:
    on_host = f"{timing['peak_host_bytes'] / 1e9:.1f} GB"
    if gpu_bytes := timing["peak_gpu_bytes"]:
        return f"{gpu_bytes / 1e9:.1f} GB on the GPU, {on_host} on the host"
    return on_host
