"""Build and install Horovod for this environment's TensorFlow.

Gloo is always built in, the site's MPI where there is one, and NCCL where CUDA is present.
"""

import argparse
import shutil
import textwrap
from importlib import metadata

from hvd_detect.cli.command import Parser, run_command
from hvd_detect.errors import InputError
from hvd_detect.horovod_build import cuda, toolchain, wheel
from hvd_detect.system import console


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
    recipe = wheel.Recipe(
        mpi=_choose_mpi(arguments.mpi),
        cuda=cuda.find_cuda() if with_nccl else None,
    )
    _print_recipe(recipe, compiler)
    built = wheel.obtain_wheel(recipe, arguments.rebuild)
    wheel.install(built, recipe)
    print(f"Horovod is installed with {', '.join(recipe.backends)}.")
    _print_how_to_start(recipe)


def _print_recipe(recipe: wheel.Recipe, compiler: str) -> None:
    print(f"Horovod {wheel.HOROVOD_VERSION} for TensorFlow {metadata.version('tensorflow')}")
    rows = [
        ("compiler", compiler),
        ("MPI", recipe.mpi.version if recipe.mpi else "no"),
        ("NCCL", recipe.cuda.nccl if recipe.cuda else "no"),
    ]
    print(textwrap.indent(console.table(rows, text_columns=2), "  "), flush=True)


def _print_how_to_start(recipe: wheel.Recipe) -> None:
    if recipe.mpi and not recipe.mpi.starts_under_horovodrun:
        print("horovodrun cannot start Open MPI 5. Use one of:")
        print("  mpirun -np 4 python -m hvd_detect.train")
        print("  horovodrun --gloo -np 4 python -m hvd_detect.train")
    else:
        print("Start with: horovodrun -np 4 python -m hvd_detect.train")


def _choose_mpi(wanted: bool | None) -> toolchain.Mpi | None:
    """Returns the MPI to build with. `wanted` is --mpi or --no-mpi, or None for neither flag."""
    if wanted is False:
        return None
    mpi = toolchain.find_mpi()
    if mpi is not None:
        return mpi
    problem = (
        "no mpicxx on PATH can compile an MPI program. Load your site's MPI module,\n"
        "or install its headers (Debian, Ubuntu: apt-get install libopenmpi-dev openmpi-bin)."
    )
    if wanted:
        raise InputError(problem)
    if shutil.which("mpirun"):
        print(f"warning: building without MPI, so mpirun will not work: {problem}")
    return None


if __name__ == "__main__":
    run_command(main)
