"""Builds Horovod's wheel from its published source, caches it and installs it."""

import email
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from hvd_detect.errors import RunError
from hvd_detect.horovod_build.cuda import Cuda, build_variables
from hvd_detect.horovod_build.python_patches import patch_python
from hvd_detect.horovod_build.toolchain import Mpi, loading_advice, output_of
from hvd_detect.system.cache import cache_folder
from hvd_detect.system.output_files import move_into_place

HOROVOD_VERSION = "0.28.1"
_HERE = Path(__file__).parent
_PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
_LIST_BACKENDS = """
import horovod.tensorflow as hvd
built = {"Gloo": hvd.gloo_built(), "MPI": hvd.mpi_built(), "NCCL": hvd.nccl_built()}
print("built:", *(name for name in built if built[name]))
"""


@dataclass(frozen=True)
class Recipe:
    """What Horovod is built with, besides Gloo. Its `repr` is part of the cache's key."""

    mpi: Mpi | None
    cuda: Cuda | None

    @property
    def backends(self) -> list[str]:
        backends = ["Gloo"]
        if self.mpi:
            backends.append("MPI")
        if self.cuda:
            backends.append("NCCL")
        return backends


def obtain_wheel(recipe: Recipe, rebuild: bool) -> Path:
    """Returns the cached wheel for this recipe, and builds it first if there is none."""
    variables = _variables(recipe)
    folder = cache_folder("horovod", _cache_key(recipe, variables))
    cached = next(folder.glob("horovod-*.whl"), None)
    if cached and not rebuild:
        print(f"Using the build cached in {folder}")
        return cached
    # The wheel's name is known only once it is built, so `drafting` cannot be used.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        _compile(variables, output=Path(scratch), log=folder / "build.log")
        compiled = next(Path(scratch).glob("horovod-*.whl"))
        draft = _patch_and_tag(compiled, recipe)
        wheel = folder / draft.name
        move_into_place(draft, wheel)
    return wheel


def build_tag() -> str:
    """Identifies this release's changes to Horovod. It goes into each wheel that is built."""
    sources = sorted([*_HERE.glob("*.cmake"), *_HERE.glob("*.cc"), *_HERE.glob("*_patches.py")])
    facts = [HOROVOD_VERSION, *(path.read_text() for path in sources)]
    # A wheel's build tag must start with a digit.
    return f"0{_digest(facts)}"


def installed_build_is_current() -> bool:
    """Whether the installed Horovod was built with this release's changes."""
    wheel_fields = metadata.distribution("horovod").read_text("WHEEL") or ""
    return email.message_from_string(wheel_fields)["Build"] == build_tag()


def install(wheel: Path, recipe: Recipe) -> None:
    """Installs the wheel, and checks that it loads with the backends that were asked for."""
    # Every build has the same version number, so pip must be told to replace the last one.
    _pip_install(wheel, "--force-reinstall", "--no-deps")
    # This adds any missing dependencies, without reinstalling those that are there.
    _pip_install(wheel)
    report = output_of(sys.executable, "-c", _LIST_BACKENDS)
    if f"built: {' '.join(recipe.backends)}" not in report.splitlines():
        raise RunError(
            f"the build does not load with {', '.join(recipe.backends)}:\n{_tail(report)}\n"
            + loading_advice(report)
        )


def _pip_install(wheel: Path, *flags: str) -> None:
    if subprocess.run([*_PIP, "install", "--quiet", *flags, str(wheel)]).returncode:
        raise RunError(f"pip could not install {wheel}; its message is above.")


def _variables(recipe: Recipe) -> dict[str, str]:
    """Returns the settings of Horovod's build. They are part of the cache's key, in this order."""
    variables = {
        "HOROVOD_WITH_TENSORFLOW": "1",
        "HOROVOD_WITHOUT_PYTORCH": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
        "HOROVOD_WITH_GLOO": "1",
    }
    if recipe.mpi:
        variables["HOROVOD_WITH_MPI"] = "1"
    else:
        variables["HOROVOD_WITHOUT_MPI"] = "1"
    if recipe.cuda:
        variables |= build_variables(recipe.cuda)
    return variables


def _cache_key(recipe: Recipe, variables: dict[str, str]) -> str:
    facts = [
        build_tag(),
        metadata.version("tensorflow"),
        sysconfig.get_config_var("SOABI"),
        platform.libc_ver(),
        repr(recipe),
        variables,
    ]
    return _digest(facts)


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


def _build_environment(variables: dict[str, str]) -> dict[str, str]:
    """Returns this process's environment, with `variables` in place of Horovod's own."""
    # CMake comes from this environment, whether or not it is activated.
    path = [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("HOROVOD_")}
    environment = inherited | variables
    environment |= {
        "PATH": os.pathsep.join(path),
        "CMAKE_TOOLCHAIN_FILE": str(_HERE / "horovod.cmake"),
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
        # Each compiler process takes over 1 GB.
        "MAKEFLAGS": f"-j{min(8, len(os.sched_getaffinity(0)))}",
    }
    return environment


def _compile(variables: dict[str, str], output: Path, log: Path) -> None:
    """Has pip build a wheel in the folder `output`, and prints each tenth of its progress."""
    command = [*_PIP, "wheel", "--verbose", "--no-cache-dir", "--no-build-isolation", "--no-deps"]
    command += ["--no-binary=horovod", f"--wheel-dir={output}", f"horovod=={HOROVOD_VERSION}"]
    print(f"Compiling takes two to eight minutes, once. Log: {log}", flush=True)
    started = time.monotonic()
    shown_percent = 0
    with (
        log.open("w") as log_file,
        subprocess.Popen(
            command,
            env=_build_environment(variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as build,
    ):
        for line in build.stdout or ():
            log_file.write(line)
            percent = _percent_done(line)
            if percent // 10 > shown_percent // 10:
                shown_percent = percent
                print(f"  {percent:3d}%  {time.monotonic() - started:3.0f} s", flush=True)
    if build.returncode:
        text = log.read_text()
        error_lines = re.findall(r"^.*(?:error:|Error|ERROR).*$", text, re.MULTILINE)
        cause = "\n".join(error_lines[:8]) or _tail(text)
        raise RunError(f"Horovod did not build:\n{cause}\nThe whole log: {log}")


def _percent_done(line: str) -> int:
    """Reads make's progress from a line such as "[ 42%] Building ...". Other lines give 0."""
    progress = re.match(r"\s*\[\s*(\d+)%\]", line)
    return int(progress[1]) if progress else 0


def _patch_and_tag(wheel: Path, recipe: Recipe) -> Path:
    """Packs the wheel anew, with its Python patched, and with a build tag that pip will record."""
    folder = wheel.parent
    unpacked = folder / "unpacked"
    shutil.unpack_archive(wheel, unpacked, "zip")
    patch_python(unpacked, with_mpi=recipe.mpi is not None)
    pack = [sys.executable, "-m", "wheel", "pack", f"--build-number={build_tag()}"]
    report = output_of(*pack, f"--dest-dir={folder}", str(unpacked))
    tagged = next(folder.glob(f"horovod-*-{build_tag()}-*.whl"), None)
    if tagged is None:
        raise RunError(
            f"{wheel.name} could not be packed:\n{_tail(report)}\nRun: pip install --upgrade wheel"
        )
    return tagged


def _tail(text: str) -> str:
    return "\n".join(text.splitlines()[-12:])
