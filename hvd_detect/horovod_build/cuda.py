"""Finds nvcc and NCCL, and lays them out as Horovod's CMake files expect."""

import os
import re
import shutil
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from hvd_detect.errors import InputError
from hvd_detect.horovod_build.toolchain import output_of

# The CUDA release that the supported TensorFlow is linked against.
CUDA_MAJOR = 12
_NCCL_PACKAGE = f"nvidia-nccl-cu{CUDA_MAJOR}"
# Horovod's run path points here, so it lives as long as the environment does.
_LINKS = Path(sys.prefix, "share", "hvd_detect")


@dataclass(frozen=True)
class Cuda:
    home: Path
    release: str
    nccl: Path


def cuda_is_present() -> bool:
    """Whether the `cuda` extra or an NVIDIA GPU is there. A login node has only the first."""
    return _packaged_nccl() is not None or Path("/dev/nvidiactl").exists()


def find_cuda() -> Cuda:
    site_nccl = os.environ.get("HOROVOD_NCCL_HOME")
    nccl = Path(site_nccl) if site_nccl else _packaged_nccl()
    if nccl is None:
        raise InputError(
            "NCCL is not installed. Install hvd_detect with its cuda extra "
            '(pip install ".[cuda]"),\nor set HOROVOD_NCCL_HOME, or build with --no-nccl.'
        )
    found = []
    for nvcc in _nvcc_candidates():
        release = re.search(r"release ((\d+)\.\d+)", output_of(str(nvcc), "--version"))
        if release and int(release[2]) == CUDA_MAJOR:
            return Cuda(nvcc.resolve().parent.parent, release[1], nccl)
        found.append(f"{nvcc} is CUDA {release[1] if release else 'of an unknown release'}")
    packages = ("cuda-nvcc-tools", "cuda-nvcc-impl", "cuda-cudart-dev", "cuda-cudart-static")
    raise InputError(
        f"building with NCCL needs the nvcc of CUDA {CUDA_MAJOR}, which TensorFlow uses; "
        f"{'; '.join(found) or 'no nvcc was found'}.\n"
        "Set CUDA_HOME to a matching toolkit. conda-forge has one:\n"
        "  micromamba create -p ~/cuda -c conda-forge "
        + " ".join(f"{package}={CUDA_MAJOR}" for package in packages)
        + "\n  export CUDA_HOME=~/cuda\n"
        "Or build with --no-nccl: gradients then travel through the CPU, which is slower."
    )


def build_variables(cuda: Cuda) -> dict[str, str]:
    """Horovod's build settings for NCCL. Makes the folders of links that they name."""
    home = cuda.home
    if not (home / "lib64").exists():
        # conda-forge keeps headers and libraries under targets/.
        target = next(home.glob("targets/*-linux"), home)
        layout = {"include": target / "include", "lib64": target / "lib"}
        layout |= {name: home / name for name in ("bin", "nvvm", "targets")}
        home = _linked(_LINKS / "cuda", layout)
    nccl = cuda.nccl
    library = nccl / "lib" / "libnccl.so.2"
    if library.exists() and not library.with_name("libnccl.so").exists():
        layout = {"lib/libnccl.so": library, "lib/libnccl.so.2": library}
        nccl = _linked(_LINKS / "nccl", layout | {"include": nccl / "include"})
    return {
        "HOROVOD_GPU_OPERATIONS": "NCCL",
        "HOROVOD_NCCL_LINK": "SHARED",
        "HOROVOD_NCCL_HOME": str(nccl),
        "HOROVOD_CUDA_HOME": str(home),
        "HOROVOD_WITHOUT_NVTX": "1",
    }


def _packaged_nccl() -> Path | None:
    try:
        return Path(str(metadata.distribution(_NCCL_PACKAGE).locate_file("nvidia/nccl")))
    except metadata.PackageNotFoundError:
        return None


def _nvcc_candidates() -> list[Path]:
    chosen = os.environ.get("HOROVOD_CUDA_HOME") or os.environ.get("CUDA_HOME")
    if chosen:
        candidates = [Path(chosen, "bin", "nvcc")]
    else:
        on_path = shutil.which("nvcc")
        candidates = [Path(on_path)] if on_path else []
        candidates += sorted(Path("/usr/local").glob("cuda*/bin/nvcc"), reverse=True)
    return list(dict.fromkeys(nvcc.resolve() for nvcc in candidates if nvcc.is_file()))


def _linked(folder: Path, targets: dict[str, Path]) -> Path:
    for name, target in targets.items():
        link = folder / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(target)
    return folder
