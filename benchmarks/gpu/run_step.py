"""Runs steps that export_step.py wrote on JAX's first device. It needs no TensorFlow.

    python benchmarks/gpu/run_step.py FOLDER...

For each, it prints a line of JSON: the time of a forward and backward pass, its memory, and, where
the folder has answers, how far its loss and gradients are from them.
"""

import json
import lzma
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

# JAX has no public way to run a StableHLO program that it did not trace.
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax._src.lib.mlir import ir

UNTIMED, TIMED = 5, 30
SAMPLE_EVERY = 101  # as in export_step.py


def compile_step(folder: Path) -> Any:
    device = jax.devices()[0]
    with mlir.make_ir_context():
        module = ir.Module.parse(lzma.decompress((folder / "step.mlir.xz").read_bytes()).decode())
        devices = xla_client.DeviceList((device,))
        return device.client.compile_and_load(module, devices, xla_client.CompileOptions())


def read_inputs(folder: Path) -> list[jax.Array]:
    """The images and each large kernel are stored as a shape, and drawn again from their number."""
    stored = np.load(folder / "inputs.npz")
    inputs = [np.random.default_rng(0).integers(0, 255, stored["in_0"], np.uint8)]
    for number in range(1, sum(name.startswith("in_") for name in stored)):
        value = stored[f"in_{number}"]
        if f"deviation_{number}" in stored:
            noise = np.random.default_rng(number).standard_normal(value, np.float32)
            value = stored[f"deviation_{number}"] * noise
        inputs.append(value)
    with jax.enable_x64():  # the seeds are int64
        return jax.device_put(inputs)


def errors(outputs: list[jax.Array], answers: np.lib.npyio.NpzFile) -> dict[str, float]:
    loss, _, *gradients = map(np.asarray, outputs)
    found = np.concatenate([np.ravel(each)[::SAMPLE_EVERY] for each in gradients])
    expected = answers["gradients"]
    return {
        "loss_error": float(abs(loss / answers["loss"] - 1)),
        "gradient_error": float(np.linalg.norm(found - expected) / np.linalg.norm(expected)),
    }


def measure(folder: Path, program: Any) -> dict[str, object]:
    inputs, milliseconds = read_inputs(folder), []
    for _ in range(UNTIMED + TIMED):
        started = time.perf_counter()
        outputs = jax.block_until_ready(program.execute(inputs))
        milliseconds.append(1000 * (time.perf_counter() - started))
    memory = program.get_compiled_memory_stats()
    size = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    answers = folder / "answers.npz"
    return {
        "step": folder.name,
        "device": jax.devices()[0].device_kind,
        "ms_quartiles": np.percentile(milliseconds[UNTIMED:], [25, 50, 75]).round(2).tolist(),
        "gigabytes": round(size / 1e9, 2),
        "loss": float(outputs[0]),
        **(errors(outputs, np.load(answers)) if answers.exists() else {}),
    }


if __name__ == "__main__":
    folders = list(map(Path, sys.argv[1:]))
    # Compiling takes most of the time. It is over before anything is timed.
    with ThreadPoolExecutor() as pool:
        programs = list(pool.map(compile_step, folders))
    for folder, program in zip(folders, programs, strict=True):
        print(json.dumps(measure(folder, program)), flush=True)
