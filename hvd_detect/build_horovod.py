"""Build and install Horovod for this environment's TensorFlow.

Gloo is always built in, the site's MPI where there is one, and NCCL where CUDA is present.
"""

import argparse
import shutil
from importlib import metadata

from hvd_detect.cli.command import Parser, run_command
from hvd_detect.errors import InputError
from hvd_detect.horovod_build import cuda, toolchain, wheel


def parser() -> Parser:
    arguments = Parser("build_horovod", __doc__)
    switch = argparse.BooleanOptionalAction
    arguments.add_argument("--mpi", action=switch, help="require MPI, or leave it out")
    arguments.add_argument("--nccl", action=switch, help="require NCCL, or leave it out")
    arguments.add_argument("--rebuild", action="store_true", help="ignore a cached build")
    return arguments


def main() -> None:
    arguments = parser().parse_args()
    compiler = toolchain.find_compiler()
    with_nccl = cuda.cuda_is_present() if arguments.nccl is None else arguments.nccl
    recipe = wheel.Recipe(_choose_mpi(arguments.mpi), cuda.find_cuda() if with_nccl else None)
    print(f"Horovod {wheel.HOROVOD_VERSION} for TensorFlow {metadata.version('tensorflow')}")
    print(f"  compiler  {compiler}")
    print(f"  MPI       {recipe.mpi.version if recipe.mpi else 'no'}")
    print(f"  NCCL      {recipe.cuda.nccl if recipe.cuda else 'no'}", flush=True)
    wheel.install(wheel.obtain_wheel(recipe, arguments.rebuild), recipe)
    print(f"Horovod is installed with {', '.join(recipe.backends)}.")
    if recipe.mpi and not recipe.mpi.starts_under_horovodrun:
        print("horovodrun cannot start Open MPI 5. Use one of:")
        print("  mpirun -np 4 python -m hvd_detect.train")
        print("  horovodrun --gloo -np 4 python -m hvd_detect.train")
    else:
        print("Start with: horovodrun -np 4 python -m hvd_detect.train")


def _choose_mpi(wanted: bool | None) -> toolchain.Mpi | None:
    if wanted is False:
        return None
    mpi = toolchain.find_mpi()
    problem = (
        "no mpicxx on PATH can compile an MPI program. Load your site's MPI module,\n"
        "or install its headers (Debian, Ubuntu: apt-get install libopenmpi-dev openmpi-bin)."
    )
    if mpi is None and wanted:
        raise InputError(problem)
    if mpi is None and shutil.which("mpirun"):
        print(f"warning: building without MPI, so mpirun will not work: {problem}")
    return mpi


if __name__ == "__main__":
    run_command(main)
