"""Finds CUDA's runtime and NCCL, which are all that Horovod needs: no nvcc, and no GPU."""

import os
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from hvd_detect.errors import InputError

# The CUDA release that the supported TensorFlow is linked against.
CUDA_MAJOR = 12
_RUNTIME = f"libcudart.so.{CUDA_MAJOR}"
_HEADERS = "tensorflow/include/third_party/gpus/cuda"  # TensorFlow's wheel has them
# Horovod's run path points here, so it lives as long as the environment does.
_LINKS = Path(sys.prefix, "share", "hvd_detect")


@dataclass(frozen=True)
class Cuda:
    runtime: Path  # the library
    nccl: Path  # the folder with lib and include


def cuda_is_present() -> bool:
    """Whether the `cuda` extra or an NVIDIA GPU is there. A login node has only the first."""
    return _packaged("nccl") is not None or Path("/dev/nvidiactl").exists()


def find_cuda() -> Cuda:
    site_nccl = os.environ.get("HOROVOD_NCCL_HOME")
    nccl, runtime = Path(site_nccl) if site_nccl else _packaged("nccl"), _find_runtime()
    if nccl and runtime:
        return Cuda(runtime, nccl)
    missing, variable = (_RUNTIME, "CUDA_HOME") if nccl else ("NCCL", "HOROVOD_NCCL_HOME")
    raise InputError(
        f"{missing} is not installed. Install hvd_detect with its cuda extra "
        f'(pip install ".[cuda]"),\nor set {variable}. Or build with --no-nccl: gradients then '
        "travel through the CPU, which is slower."
    )


def build_variables(cuda: Cuda) -> dict[str, str]:
    """Horovod's build settings for NCCL. Makes the folder of links that they name."""
    nccl = cuda.nccl
    library = nccl / "lib" / "libnccl.so.2"
    if library.exists() and not library.with_name("libnccl.so").exists():
        layout = {"lib/libnccl.so": library, "lib/libnccl.so.2": library}
        nccl = _linked(_LINKS / "nccl", layout | {"include": nccl / "include"})
    headers = metadata.distribution("tensorflow").locate_file(_HEADERS)
    return {
        "HOROVOD_GPU_OPERATIONS": "NCCL",
        "HOROVOD_NCCL_LINK": "SHARED",
        "HOROVOD_NCCL_HOME": str(nccl),
        "HOROVOD_WITHOUT_NVTX": "1",
        # These two are for horovod.cmake.
        "HOROVOD_CUDART": str(cuda.runtime),
        "HOROVOD_CUDA_HEADERS": f"{headers}/include;{headers}/libcudacxx/include",
    }


def _packaged(name: str) -> Path | None:
    try:
        package = metadata.distribution(f"nvidia-{name}-cu{CUDA_MAJOR}")
    except metadata.PackageNotFoundError:
        return None
    return Path(str(package.locate_file(f"nvidia/{name}")))


def _find_runtime() -> Path | None:
    """The cuda extra's comes first, as it does for TensorFlow."""
    chosen = os.environ.get("HOROVOD_CUDA_HOME") or os.environ.get("CUDA_HOME")
    sites = [Path(chosen)] if chosen else sorted(Path("/usr/local").glob("cuda*"), reverse=True)
    homes = filter(None, [_packaged("cuda_runtime"), *sites])
    patterns = f"lib*/{_RUNTIME}", f"targets/*/lib/{_RUNTIME}"
    return next((x for home in homes for pattern in patterns for x in home.glob(pattern)), None)


def _linked(folder: Path, targets: dict[str, Path]) -> Path:
    for name, target in targets.items():
        link = folder / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(target)
    return folder
