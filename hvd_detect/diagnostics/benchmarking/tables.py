"""Timings as text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

# As `benchmark --json` prints it.
Timing = dict[str, Any]

# These add up to a step. The update is part of the compute.
PARTS = ("input", "compute", "all_reduce")
_ROWS = {
    "input": "waiting for input",
    "compute": "compute",
    "update": "  of which the update",
    "all_reduce": "all-reduce",
}


def step_table(timing: Timing) -> str:
    step, (slowest, fastest) = timing["step_seconds"], timing["images_per_second_range"]
    rows = {
        "images per second": f"{timing['images_per_second']:.1f} "
        f"(single steps: {slowest:.1f} to {fastest:.1f})",
        "a step": f"{step * 1000:.0f} ms",
    }
    for key, name in _ROWS.items():
        seconds = timing[f"{key}_seconds"]
        rows[f"  {name}"] = f"{seconds * 1000:.0f} ms, {seconds / step:.1%}"
    rows["gradients"] = f"{timing['gradient_bytes'] / 1e6:.1f} MB"
    rows["peak memory of a rank"] = _memory(timing)
    if loader := timing["loader_images_per_second"]:
        rows["a rank's loader alone"] = f"{loader:.0f} images per second"
    lines = [f"{name:25}{value}" for name, value in rows.items()]
    return "\n".join([timing["setup"], "", *lines])


def scaling_table(timings: Sequence[Timing], plot: Path) -> str:
    lines = [
        "ranks  batch  images/s  efficiency  input  compute  (update)  all-reduce  "
        "peak memory of a rank"
    ]
    for each in timings:
        shares = {key: each[f"{key}_seconds"] / each["step_seconds"] for key in _ROWS}
        lines.append(
            f"{each['ranks']:5}  {each['global_batch']:5}  {each['images_per_second']:8.1f}  "
            f"{each['efficiency']:10.0%}  {shares['input']:5.0%}  {shares['compute']:7.0%}  "
            f"{shares['update']:8.0%}  {shares['all_reduce']:10.0%}  {_memory(each)}"
        )
    return "\n".join([*lines, f"\nplot  {plot}"])


def _memory(timing: Timing) -> str:
    on_gpu = timing["peak_gpu_bytes"]
    on_host = f"{timing['peak_host_bytes'] / 1e9:.1f} GB"
    return f"{on_gpu / 1e9:.1f} GB on the GPU, {on_host} on the host" if on_gpu else on_host
