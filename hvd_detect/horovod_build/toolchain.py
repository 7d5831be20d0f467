"""Finds the C++ compiler and the MPI that Horovod will be built with."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from hvd_detect.errors import InputError

_MPI_PROGRAM = "#include <mpi.h>\nint main() { return MPI_Init(nullptr, nullptr); }\n"


@dataclass(frozen=True)
class Mpi:
    compiler: str
    version: str

    @property
    def starts_under_horovodrun(self) -> bool:
        """Whether this MPI takes the flags that horovodrun passes. Open MPI 5 no longer does."""
        open_mpi = re.search(r"(?:Open MPI|OpenRTE)\)? (\d+)", self.version)
        return open_mpi is None or int(open_mpi[1]) < 5


def output_of(*command: str) -> str:
    """Runs a program and returns what it prints, whether or not it succeeds."""
    finished = subprocess.run(command, capture_output=True, text=True, errors="replace")
    return (finished.stdout + finished.stderr).strip()


def find_compiler() -> str:
    """Returns the C++ compiler's version line. Raises if the compiler or make is missing."""
    compiler = _compiler()
    missing = [program for program in (compiler[0], "make") if not shutil.which(program)]
    if missing:
        raise InputError(
            f"Horovod is compiled here, and {' and '.join(missing)} cannot be found.\n"
            "Install a C++ compiler and make (Debian, Ubuntu: apt-get install g++ make;\n"
            "Fedora, RHEL: dnf install gcc-c++ make), or set CXX to your compiler."
        )
    return output_of(*compiler, "--version").partition("\n")[0]


def loading_advice(failure: str) -> str:
    """Says what to do about a build that does not load. `failure` is what the attempt printed."""
    if not re.search(r"version `(GLIBCXX|CXXABI)_", failure):
        return "If MPI or CUDA has changed since it was cached, run again with --rebuild."
    library = Path(output_of(*_compiler(), "-print-file-name=libstdc++.so.6")).resolve()
    return (
        "The compiler's C++ library is newer than the system's, which TensorFlow loads. Run again\n"
        "with CXX=/usr/bin/c++ and --rebuild, or set this, now and for every job:\n"
        f"export LD_LIBRARY_PATH={shlex.quote(str(library.parent))}:$LD_LIBRARY_PATH"
    )


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def find_mpi() -> Mpi | None:
    """Returns the MPI on PATH, if a program can be compiled against it."""
    compiler = shutil.which("mpicxx")
    if compiler is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.cc")
        program = Path(folder, "probe")
        source.write_text(_MPI_PROGRAM)
        output_of(compiler, str(source), "-o", str(program))
        if not program.exists():
            return None
    return Mpi(compiler, _mpi_version())


def _mpi_version() -> str:
    """Returns the start of what mpirun says about its version, as one line."""
    # Some SLURM sites install no mpirun.
    if not shutil.which("mpirun"):
        return "MPI"
    first_paragraph, _, _ = output_of("mpirun", "--version").partition("\n\n")
    return " ".join(first_paragraph.split())[:60]
