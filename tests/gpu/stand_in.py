"""A stand-in for CUDA, on which TensorFlow's placement, XLA's GPU compiler and NCCL's calls run.

It finds missing kernels, failed compilations and trips to the host, and it times the host's part of
a step. It says nothing of numbers, of kernels' speed or of NCCL's transports.

    python -m tests.gpu.stand_in    installs and builds it, once, and prints its variables
"""

import ctypes
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from filelock import FileLock

from hvd_detect.horovod_build import cuda, toolchain, wheel

FOLDER = Path(sys.prefix, "stand-in")
SOURCE = Path(__file__).with_name("driver.c")
# What the cuda extra has that is no mere library: ptxas, and what Horovod is built against.
PACKAGES = ["nvidia-cuda-nvcc-cu12", "nvidia-cuda-runtime-cu12", "nvidia-nccl-cu12"]
LIBRARIES = ["cuda.so.1", "cudart.so.12", "cublas.so.12", "cublasLt.so.12", "cudnn.so.9"]
LIBRARIES += ["cufft.so.11", "cusolver.so.11", "cusparse.so.12", "nccl.so.2", "nvidia-ml.so.1"]
LIBRARIES += ["nvrtc.so.12"]


class Counts(ctypes.Structure):
    """Since the process began. An idle spell is a launch that finds the device with no work."""

    _names = ["launches", "copies_to_device", "bytes_to_device", "copies_to_host", "bytes_to_host"]  # noqa: RUF012
    _names += ["all_reduces", "all_reduce_bytes", "hidden_all_reduces"]
    _fields_ = [(name, ctypes.c_long) for name in (*_names, "synchronisations", "idle_spells")]


def counts():
    found = Counts.in_dll(ctypes.CDLL("libcuda.so.1"), "stand_in_counts")
    return {name: getattr(found, name) for name, _ in Counts._fields_}


def set_speed(launch_seconds=0.0, seconds_per_sum=0.0):
    """How long the device takes for a kernel, and for each value of an all-reduce."""
    for name, seconds in {
        "launch_seconds": launch_seconds,
        "seconds_per_sum": seconds_per_sum,
    }.items():
        ctypes.c_double.in_dll(ctypes.CDLL("libcuda.so.1"), f"stand_in_{name}").value = seconds


def variables(gpus=1):
    """The environment in which a process finds so many H100s."""
    FOLDER.mkdir(exist_ok=True)
    with FileLock(FOLDER / "lock"):
        _install_packages()
        _build_libraries()
        if gpus > 1:
            _build_horovod()
    return {
        "LD_LIBRARY_PATH": str(FOLDER / "libraries"),
        "PYTHONPATH": os.pathsep.join(str(FOLDER / name) for name in ("packages", "horovod")),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        "STAND_IN_GPUS": str(gpus),
        # Tuning needs a device, and optimising only takes time.
        "XLA_FLAGS": "--xla_gpu_autotune_level=0 --xla_gpu_disable_gpuasm_optimizations",
    }


def _install_packages():
    if not (FOLDER / "packages").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
        subprocess.run([*pip, f"--target={FOLDER / 'partial'}", *PACKAGES], check=True)
        (FOLDER / "partial").rename(FOLDER / "packages")


def _build_libraries():
    folder, tensorflow = FOLDER / "libraries", metadata.distribution("tensorflow")
    library, built_from = folder / "libstand_in.so", folder / SOURCE.name
    if built_from.exists() and built_from.read_text() == SOURCE.read_text():
        return
    folder.mkdir(exist_ok=True)
    # Every other function that TensorFlow knows of succeeds, and does nothing.
    stubs = tensorflow.locate_file("tensorflow/libtensorflow_framework.so.2")
    listed = subprocess.check_output(["nm", "-D", "--defined-only", stubs], text=True)
    names = set(re.findall(r" ((?:_*cu[A-Zbdfs]|nccl|nvml|nvrtc)\w+)", listed))
    rest = "".join(f"__attribute__((weak)) long {name}() {{ return 0; }}\n" for name in names)
    (folder / "rest.c").write_text(rest)
    headers = tensorflow.locate_file("tensorflow/include/third_party/gpus/cuda/include")
    flags = ["-O1", "-fPIC", "-shared", "-pthread", "-Wl,-Bsymbolic", f"-I{headers}"]
    subprocess.run(["gcc", *flags, "-o", library, SOURCE, folder / "rest.c"], check=True)
    for name in LIBRARIES:
        (folder / f"lib{name}").unlink(missing_ok=True)
        (folder / f"lib{name}").symlink_to(library)
    shutil.copy(SOURCE, built_from)


def _build_horovod():
    """With NCCL, by the same route as `build_horovod`, and beside the environment's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(FOLDER / "packages")
        patch.setenv("XDG_CACHE_HOME", str(FOLDER / "cache"))
        built = wheel.obtain_wheel(wheel.Recipe(toolchain.find_mpi(), cuda.find_cuda()), False)
    if not (marker := FOLDER / "horovod" / built.parent.name).exists():
        shutil.rmtree(marker.parent, ignore_errors=True)
        zipfile.ZipFile(built).extractall(marker.parent)
        marker.touch()


if __name__ == "__main__":
    print(*(f"export {name}={shlex.quote(x)}" for name, x in variables(2).items()), sep="\n")
