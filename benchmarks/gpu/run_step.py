"""Runs steps that export_step.py wrote on JAX's first device. It needs no TensorFlow.

    python benchmarks/gpu/run_step.py FOLDER...

For each, it prints a line of JSON: the time of a forward and backward pass, its memory, and how far
its loss and gradients are from those that TensorFlow computed on a CPU.
"""

import json
import lzma
import sys
import time
from pathlib import Path

import jax
import numpy as np

# JAX has no public way to run a StableHLO program that it did not trace.
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax._src.lib.mlir import ir

UNTIMED, TIMED = 5, 30
SAMPLE_EVERY = 101  # as in export_step.py


def read_inputs(answers: np.lib.npyio.NpzFile) -> list[np.ndarray]:
    """A large kernel is stored as its shape and deviation, and drawn again from its number."""
    inputs = []
    for number in range(sum(name.startswith("in_") for name in answers)):
        value = answers[f"in_{number}"]
        if f"deviation_{number}" in answers:
            noise = np.random.default_rng(number).standard_normal(value, np.float32)
            value = answers[f"deviation_{number}"] * noise
        inputs.append(value)
    return inputs


def measure(folder: Path) -> dict[str, object]:
    device, started = jax.devices()[0], time.perf_counter()
    with mlir.make_ir_context():
        module = ir.Module.parse(lzma.decompress((folder / "step.mlir.xz").read_bytes()).decode())
        devices = xla_client.DeviceList((device,))
        program = device.client.compile_and_load(module, devices, xla_client.CompileOptions())
    compile_seconds = time.perf_counter() - started

    answers = np.load(folder / "answers.npz")
    inputs = [jax.device_put(value, device) for value in read_inputs(answers)]
    milliseconds = []
    for _ in range(UNTIMED + TIMED):
        started = time.perf_counter()
        outputs = jax.block_until_ready(program.execute(inputs))
        milliseconds.append(1000 * (time.perf_counter() - started))

    found = np.concatenate([np.ravel(each)[::SAMPLE_EVERY] for each in outputs])
    expected = np.concatenate([answers[f"out_{number}"] for number in range(len(outputs))])
    memory = program.get_compiled_memory_stats()
    size = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return {
        "step": folder.name,
        "device": device.device_kind,
        "compile_seconds": round(compile_seconds),
        "ms_quartiles": np.percentile(milliseconds[UNTIMED:], [25, 50, 75]).round(2).tolist(),
        "gigabytes": round(size / 1e9, 2),
        "loss": float(found[0]),
        "loss_error": float(abs(found[0] / expected[0] - 1)),
        "gradient_error": float(
            np.linalg.norm(found[1:] - expected[1:]) / np.linalg.norm(expected[1:])
        ),
    }


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)  # the seeds are int64
    for name in sys.argv[1:]:
        print(json.dumps(measure(Path(name))), flush=True)
