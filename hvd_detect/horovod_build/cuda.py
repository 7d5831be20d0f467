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
# TensorFlow's wheel has CUDA's headers.
_HEADERS = "tensorflow/include/third_party/gpus/cuda"
# Horovod's run path points to this folder, which must therefore last as long as the environment.
_LINKS = Path(sys.prefix, "share", "hvd_detect")


@dataclass(frozen=True)
class Cuda:
    runtime: Path  # the library libcudart
    nccl: Path  # the folder that holds NCCL's lib and include


def cuda_is_present() -> bool:
    """Whether the `cuda` extra or an NVIDIA GPU is there. A login node has only the first."""
    return _packaged("nccl") is not None or Path("/dev/nvidiactl").exists()


def find_cuda() -> Cuda:
    """Finds CUDA's runtime and NCCL, or raises an error that says how to get the missing one."""
    site_nccl = os.environ.get("HOROVOD_NCCL_HOME")
    nccl = Path(site_nccl) if site_nccl else _packaged("nccl")
    if nccl is None:
        raise _not_installed("NCCL", variable="HOROVOD_NCCL_HOME")
    runtime = _find_runtime()
    if runtime is None:
        raise _not_installed(_RUNTIME, variable="CUDA_HOME")
    return Cuda(runtime, nccl)


def _not_installed(missing: str, variable: str) -> InputError:
    return InputError(
        f"{missing} is not installed. Install hvd_detect with its cuda extra "
        f'(pip install ".[cuda]"),\nor set {variable}. Or build with --no-nccl: gradients then '
        "travel through the CPU, which is slower."
    )


def build_variables(cuda: Cuda) -> dict[str, str]:
    """Returns Horovod's build settings for NCCL, and makes any folder of links that they name."""
    nccl = cuda.nccl
    library = nccl / "lib" / "libnccl.so.2"
    # The linker needs the name without a version, which pip's package lacks.
    if library.exists() and not library.with_name("libnccl.so").exists():
        targets = {
            "lib/libnccl.so": library,
            "lib/libnccl.so.2": library,
            "include": nccl / "include",
        }
        nccl = _LINKS / "nccl"
        _make_links(nccl, targets)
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
    """Returns the folder of one of NVIDIA's pip packages, if it is installed."""
    try:
        package = metadata.distribution(f"nvidia-{name}-cu{CUDA_MAJOR}")
    except metadata.PackageNotFoundError:
        return None
    return Path(str(package.locate_file(f"nvidia/{name}")))


def _find_runtime() -> Path | None:
    """Finds CUDA's runtime library. The cuda extra's comes first, as it does for TensorFlow."""
    homes = []
    if packaged := _packaged("cuda_runtime"):
        homes.append(packaged)
    if chosen := os.environ.get("HOROVOD_CUDA_HOME") or os.environ.get("CUDA_HOME"):
        homes.append(Path(chosen))
    else:
        homes += sorted(Path("/usr/local").glob("cuda*"), reverse=True)

    for home in homes:
        for pattern in (f"lib*/{_RUNTIME}", f"targets/*/lib/{_RUNTIME}"):
            if library := next(home.glob(pattern), None):
                return library
    return None


def _make_links(folder: Path, targets: dict[str, Path]) -> None:
    for name, target in targets.items():
        link = folder / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(target)
