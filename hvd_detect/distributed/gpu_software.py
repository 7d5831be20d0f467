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

_WORKING_GPUS = "P100, V100, T4, A100, A10, L4, L40, H100, H200, and GeForce from the 10 series on"
# The compute capability with which each of NVIDIA's generations begins.
_PASCAL = (6, 0)
_TURING = (7, 5)
_HOPPER = (9, 0)
_BLACKWELL = (10, 0)
_GEFORCE_BLACKWELL = (12, 0)
_LAST_CUDNN_BEFORE_TURING = "9.10.2.21"
# Google Kubernetes Engine mounts the driver there.
_MOUNTED_DRIVER = Path("/usr/local/nvidia/lib64")


@dataclass(frozen=True)
class GpuSoftware:
    """A GPU, and the versions of the software that drives it."""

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
        """Returns what keeps this GPU from training, each fault with its fix."""
        if self.capability < _PASCAL or _BLACKWELL <= self.capability < _GEFORCE_BLACKWELL:
            return [f"This TensorFlow cannot compile for that GPU. It can for the {_WORKING_GPUS}."]
        faults = []
        is_before_turing = self.capability < _TURING
        if self.capability >= _HOPPER:
            # The driver compiles TensorFlow's kernels for these, from PTX 8.5.
            least_cuda = (12, 5)
            release = 555
        else:
            least_cuda = (12, 0)
            release = 525
        if self.driver < least_cuda:
            faults.append(f"That driver is too old for it. Install release {release} or later.")
        if is_before_turing and self.cudnn >= (9, 11):
            faults.append(
                "That cuDNN has dropped it. Run: pip install "
                f"nvidia-cudnn-cu12=={_LAST_CUDNN_BEFORE_TURING}"
            )
        ptxas_is_too_old = self.ptxas is not None and self.ptxas < (12, 0)
        ptxas_is_too_new = self.ptxas is not None and self.ptxas >= (13, 0) and is_before_turing
        if ptxas_is_too_old or ptxas_is_too_new:
            faults.append(
                "That ptxas cannot compile for it. Run: pip install nvidia-cuda-nvcc-cu12\n"
                "and leave --xla_gpu_cuda_data_dir out of XLA_FLAGS."
            )
        return faults


def find(model: str, capability: Version) -> GpuSoftware:
    """Finds the versions. Call this once TensorFlow has listed its GPUs, which loads cuDNN."""
    driver = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
    cudnn = ctypes.CDLL("libcudnn.so.9").cudnnGetVersion()
    return GpuSoftware(
        model,
        capability,
        driver=divmod(driver.value // 10, 100),  # 12090 is 12.9
        cudnn=divmod(cudnn // 100, 100),  # 91002 is 9.10.2
        ptxas=_ptxas_version(),
    )


def why_unusable() -> str:
    """Says why TensorFlow sees no GPU on a host that has one, and how to fix that."""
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
    ptxas = _find_ptxas()
    if ptxas is None:
        return None
    printed = subprocess.run([ptxas, "--version"], capture_output=True, text=True).stdout
    release = re.search(r"release (\d+)\.(\d+)", printed)
    if release is None:
        return None
    return int(release[1]), int(release[2])


def _find_ptxas() -> str | None:
    """Finds the ptxas that XLA would take."""
    folders = [os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    if cuda_folder := _xla_flags().get("--xla_gpu_cuda_data_dir"):
        folders.insert(0, f"{cuda_folder}/bin")
    return shutil.which("ptxas", path=os.pathsep.join(folders))


def _xla_flags() -> dict[str, str]:
    flags = {}
    for flag in shlex.split(os.environ.get("XLA_FLAGS", "")):
        name, _, value = flag.partition("=")
        flags[name] = value
    return flags


def _dotted(version: Version) -> str:
    major, minor = version
    return f"{major}.{minor}"
