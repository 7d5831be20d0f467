"""Compiles exported steps for an H100, with no GPU. Needs `pip install "jax[cuda13]"`.

    python benchmarks/gpu/compile_for_h100.py FOLDER ...

For the whole pass, and for its stages if export_step wrote them, it prints the memory, the
launches, and the loops whose length the host must ask the GPU for.
"""

import lzma
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}

from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax._src.lib.mlir import ir
from jax.experimental import topologies

H100 = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  memory_bandwidth: 3352320000000  l2_cache_size: 52428800  device_memory_size: 84942979072
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}"""


class Cost(NamedTuple):
    memory: int
    results: int  # bytes
    launches: int
    open_loops: int


def cost_of(path: Path) -> Cost:
    topology = topologies.get_topology_desc("", "cuda", target_config=H100, topology="1x1x1")
    device, options = topology.devices[0], xla_client.CompileOptions()
    options.env_option_overrides = [("xla_gpu_autotune_level", 0)]  # tuning needs the device
    with mlir.make_ir_context():
        module = ir.Module.parse(lzma.decompress(path.read_bytes()).decode())
        program = device.client.compile(module, xla_client.DeviceList((device,)), options)
    text, memory = program.hlo_modules()[0].to_string(), program.get_compiled_memory_stats()
    kinds = r" (?:fusion|custom-call|sort|while|conditional|copy)\("
    loops = [line for line in text.splitlines() if " while(" in line]
    return Cost(
        memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes,
        memory.output_size_in_bytes,
        len(re.findall(kinds, text[text.index("\nENTRY") :])),
        sum("known_trip_count" not in line for line in loops),
    )


def show(title: str, costs: list[Cost]) -> None:
    # At worst, the results of all earlier stages are still held.
    memory = max(x.memory + sum(y.results for y in costs[:n]) for n, x in enumerate(costs))
    _, _, launches, loops = map(sum, zip(*costs, strict=True))
    bound = "at most " if len(costs) > 1 else ""
    print(
        f"{title}: {bound}{memory / 1e9:.2f} GB of memory, "
        f"{launches} launches, {loops} loops of unknown length",
        flush=True,
    )


if __name__ == "__main__":
    for folder in map(Path, sys.argv[1:]):
        show(f"{folder.name}, whole", [cost_of(folder / "step.mlir.xz")])
        if stages := sorted(folder.glob("stage_*.mlir.xz")):
            show(f"{folder.name}, in {len(stages)} stages", list(map(cost_of, stages)))
