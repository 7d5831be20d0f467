"""Whether a GPU, its driver, cuDNN and ptxas work together under this TensorFlow."""

import ctypes
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

Version = tuple[int, int]

_WORKING = "P100, V100, T4, A100, A10, L4, L40, H100, H200, and GeForce from the 10 series on"
_TURING = (7, 5)
_LAST_CUDNN_BEFORE_TURING = "9.10.2.21"
# Google Kubernetes Engine mounts the driver there.
_MOUNTED_DRIVER = Path("/usr/local/nvidia/lib64")


@dataclass(frozen=True)
class GpuSoftware:
    model: str
    capability: Version
    driver: Version  # the newest CUDA that it runs
    cudnn: Version
    ptxas: Version | None

    def describe(self) -> str:
        ptxas = f"ptxas {_dotted(self.ptxas)}" if self.ptxas else "no ptxas"
        return (
            f"{self.model} (capability {_dotted(self.capability)}), a driver for CUDA "
            f"{_dotted(self.driver)}, cuDNN {_dotted(self.cudnn)} and {ptxas}"
        )

    def faults(self) -> list[str]:
        """What keeps it from training, each with its fix."""
        if self.capability[0] < 6 or self.capability[0] in (10, 11):
            return [f"This TensorFlow cannot compile for that GPU. It can for the {_WORKING}."]
        faults, is_old = [], self.capability < _TURING
        # From the H100 on, the driver compiles TensorFlow's kernels, from PTX 8.5.
        cuda, release = ((12, 5), 555) if self.capability[0] >= 9 else ((12, 0), 525)
        if self.driver < cuda:
            faults.append(f"That driver is too old for it. Install release {release} or later.")
        if is_old and self.cudnn >= (9, 11):
            faults.append(
                "That cuDNN has dropped it. Run: pip install "
                f"nvidia-cudnn-cu12=={_LAST_CUDNN_BEFORE_TURING}"
            )
        if self.ptxas and (self.ptxas[0] < 12 or (is_old and self.ptxas[0] > 12)):
            faults.append(
                "That ptxas cannot compile for it. Run: pip install nvidia-cuda-nvcc-cu12\n"
                "and leave --xla_gpu_cuda_data_dir out of XLA_FLAGS."
            )
        return faults


def find(model: str, capability: Version) -> GpuSoftware:
    """Call this once TensorFlow has listed its GPUs, and so has loaded the libraries."""
    driver = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
    cudnn = ctypes.CDLL("libcudnn.so.9").cudnnGetVersion()
    versions = divmod(driver.value // 10, 100), divmod(cudnn // 100, 100)
    return GpuSoftware(model, capability, *versions, _ptxas_version())


def why_unusable() -> str:
    """Why TensorFlow sees no GPU on a host that has one, and the fix."""
    try:
        status = ctypes.CDLL("libcuda.so.1").cuInit(0)
    except OSError:
        if (_MOUNTED_DRIVER / "libcuda.so.1").exists():
            return (
                f"the driver is not on the loader's path. Add {_MOUNTED_DRIVER} to LD_LIBRARY_PATH."
            )
        return (
            "the driver's libcuda.so.1 is missing. Install the driver; in a container, add "
            "--gpus all for Docker, or --nv for Apptainer."
        )
    if status:
        return (
            f"the driver does not start (CUDA error {status}). Check nvidia-smi, and that "
            "CUDA_VISIBLE_DEVICES names a GPU that this job was given."
        )
    return (
        'CUDA\'s libraries are missing. Run: pip install "tensorflow[and-cuda]"\n'
        "and then: python -m hvd_detect.build_horovod"
    )


def _ptxas_version() -> Version | None:
    """Of the ptxas that XLA takes."""
    flags = dict(x.partition("=")[::2] for x in shlex.split(os.environ.get("XLA_FLAGS", "")))
    folders = [f"{flags.get('--xla_gpu_cuda_data_dir')}/bin", os.environ.get("PATH", "")]
    if not (
        ptxas := shutil.which("ptxas", path=os.pathsep.join([*folders, "/usr/local/cuda/bin"]))
    ):
        return None
    printed = subprocess.run([ptxas, "--version"], capture_output=True, text=True).stdout
    release = re.search(r"release (\d+)\.(\d+)", printed)
    return (int(release[1]), int(release[2])) if release else None


def _dotted(version: Version) -> str:
    return "{}.{}".format(*version)
