"""The patches of Horovod's source, and how a build without today's patches is recognised."""

import importlib
import os
import runpy
import subprocess
import sysconfig
import zipfile
from pathlib import Path

import pytest

from hvd_detect.errors import RunError
from hvd_detect.horovod_build import wheel
from hvd_detect.horovod_build.python_patches import patch_python
from tests.launching import PYTHON, run

TOOLCHAIN = Path(wheel.__file__).with_name("horovod.cmake")
OPS = "horovod/tensorflow/mpi_ops.cc"
CONTROLLER = "horovod/common/mpi/mpi_controller.cc"
# Each patch's file, and the text that it looks for there.
PATCHES = [
    ("third_party/flatbuffers/include/flatbuffers/stl_emulation.h", "const size_type count_;"),
    (OPS, "class HorovodAllreduceOp : public AsyncOpKernel {"),
    (OPS, "if (hvd_event.event) {"),
    (CONTROLLER, "MPI_Allreduce(MPI_IN_PLACE, bitvector"),
    (CONTROLLER, '#include "mpi_controller.h"'),
]
LAYER_IMPORT = "from horovod.tensorflow.sync_batch_norm import SyncBatchNormalization\n"
WAIT_FOR_SHELL = """\
    try:
        p.wait(timeout=GRACEFUL_TERMINATION_TIME_S)
    except psutil.TimeoutExpired:
"""
PROJECT = """
cmake_minimum_required(VERSION 3.19)
project(horovod NONE)
add_custom_target(gloo)
add_subdirectory(horovod/tensorflow)
"""


def write_source(folder, without=None):
    """A project with Horovod's layout and targets, which holds only what the patches look for."""
    for file, text in PATCHES:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        with (folder / file).open("a") as source:
            source.write("// reworded\n" if text == without else f"{text}\n")
    (folder / "CMakeLists.txt").write_text(PROJECT)
    (folder / "horovod/tensorflow/CMakeLists.txt").write_text("add_custom_target(tensorflow)\n")
    (folder / "horovod/tensorflow/xla_mpi_ops.cc").touch()


def configure(folder, status=0):
    """Runs CMake as a build with NCCL does, and returns what it printed."""
    variables = [f"CMAKE_TOOLCHAIN_FILE={TOOLCHAIN}", "HOROVOD_CUDART=libcudart.so"]
    cmake = Path(sysconfig.get_path("scripts"), "cmake")
    return run(["env", *variables, cmake, "-S", folder, "-B", folder / "build"], status)


def test_each_patch_is_applied_once_however_often_cmake_runs(tmp_path):
    write_source(tmp_path)
    configure(tmp_path)
    configure(tmp_path)
    patched = "".join((tmp_path / file).read_text() for file in dict(PATCHES))
    assert "const size_type" not in patched
    for addition in ("IsExpensive", "unawaited/", "UnhurriedAllreduce(", "unhurried_allreduce.cc"):
        assert patched.count(addition) == 1


@pytest.mark.parametrize(("file", "text"), PATCHES)
def test_a_patch_that_matches_nothing_stops_the_build(file, text, tmp_path):
    write_source(tmp_path, without=text)
    printed = configure(tmp_path, status=None)
    assert f"error: Horovod's {file} cannot be patched, since it lacks `{text}`" in printed


def write_python(folder):
    """Horovod's Python files, with only what the patches look for."""
    files = {
        "common/util.py": "def _cache(f): ...\n@_cache\ndef nccl_built(): ...\n",
        "tensorflow/__init__.py": LAYER_IMPORT,
        "runner/common/util/safe_shell_exec.py": WAIT_FOR_SHELL,
    }
    for file, text in files.items():
        (folder / "horovod" / file).parent.mkdir(parents=True)
        (folder / "horovod" / file).write_text(text)


@pytest.mark.parametrize("with_mpi", [False, True])
def test_horovodrun_is_told_the_backends_of_the_build(with_mpi, tmp_path):
    write_python(tmp_path)
    patch_python(tmp_path, with_mpi)
    util = runpy.run_path(tmp_path / "horovod/common/util.py")
    assert (util["gloo_built"](), util["mpi_built"](verbose=True)) == (True, with_mpi)


def test_a_patch_of_python_that_matches_nothing_stops_the_build(tmp_path):
    write_python(tmp_path)
    (tmp_path / "horovod/tensorflow/__init__.py").write_text("# reworded\n")
    with pytest.raises(RunError, match=r"tensorflow/__init__\.py cannot be patched"):
        patch_python(tmp_path, with_mpi=True)


def test_the_installed_horovod_still_has_its_keras_layer(world):
    horovod = importlib.import_module("horovod.tensorflow")
    assert horovod.SyncBatchNormalization.__name__ == "SyncBatchNormalization"
    assert not hasattr(horovod, "SyncLayerNormalization")


def test_the_installed_horovodrun_keeps_the_exit_status_of_a_rank_that_it_stops(monkeypatch):
    shell_exec = importlib.import_module("horovod.runner.common.util.safe_shell_exec")
    monkeypatch.setattr(shell_exec, "GRACEFUL_TERMINATION_TIME_S", 0.1)
    shell = subprocess.Popen("exit 3", shell=True)
    # The shell has ended, and the thread that waits for it has not had its turn yet.
    os.waitid(os.P_PID, shell.pid, os.WEXITED | os.WNOWAIT)
    shell_exec.terminate_executor_shell_and_children(shell.pid)
    assert shell.wait() == 3


def test_a_build_is_current_only_with_the_tag_of_todays_patches(tmp_path, monkeypatch):
    name = f"horovod-{wheel.HOROVOD_VERSION}"
    information = tmp_path / "installed" / f"{name}.dist-info"
    information.mkdir(parents=True)
    (information / "METADATA").write_text(f"Name: horovod\nVersion: {wheel.HOROVOD_VERSION}\n")
    (information / "WHEEL").write_text("Wheel-Version: 1.0\nTag: py3-none-any\n")
    write_python(information.parent)
    monkeypatch.syspath_prepend(information.parent)
    assert not wheel.installed_build_is_current()

    run([PYTHON, "-m", "wheel", "pack", information.parent, "--dest-dir", tmp_path])
    compiled = tmp_path / f"{name}-py3-none-any.whl"
    with zipfile.ZipFile(wheel._patch_and_tag(compiled, wheel.Recipe(None, None))) as tagged:
        tagged.extractall(information.parent)
    assert wheel.installed_build_is_current()

    later_release = tmp_path / "later"
    later_release.mkdir()
    (later_release / "horovod.cmake").write_text(TOOLCHAIN.read_text())
    monkeypatch.setattr(wheel, "_HERE", later_release)
    assert not wheel.installed_build_is_current()
