import pytest

from hvd_detect.errors import InputError
from hvd_detect.horovod_build import cuda, toolchain
from hvd_detect.horovod_build.wheel import HOROVOD_VERSION
from tests.launching import ROOT


def program(path, output):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{output}'\n")
    path.chmod(0o755)


def test_a_missing_compiler_gets_a_plain_message(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(InputError, match="no-such-compiler cannot be found"):
        toolchain.find_compiler()


def test_a_compiler_newer_than_the_system_gets_its_librarys_folder_named(tmp_path, monkeypatch):
    program(tmp_path / "c++", "/opt/gcc/bin/../lib64/libstdc++.so.6")
    monkeypatch.setenv("CXX", str(tmp_path / "c++"))
    advice = toolchain.loading_advice("libstdc++.so.6: version `GLIBCXX_3.4.32' not found")
    assert "export LD_LIBRARY_PATH=/opt/gcc/lib64:" in advice
    assert "LD_LIBRARY_PATH" not in toolchain.loading_advice("libmpi.so.40: cannot open")


def test_an_mpi_without_headers_is_not_used(tmp_path, monkeypatch):
    program(tmp_path / "mpicxx", "fatal error: mpi.h: No such file or directory")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert toolchain.find_mpi() is None


@pytest.mark.parametrize(
    ("version", "starts"),
    [("mpirun (Open MPI) 4.1.4", True), ("mpirun (Open MPI) 5.0.11", False), ("HYDRA 4.0", True)],
)
def test_horovodrun_cannot_start_open_mpi_5(version, starts):
    assert toolchain.Mpi("mpicxx", version).starts_under_horovodrun == starts


def test_a_sites_cuda_must_be_tensorflows_and_needs_no_nvcc(tmp_path, monkeypatch):
    monkeypatch.setattr(cuda, "_packaged", lambda _: None)
    monkeypatch.setenv("HOROVOD_CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("HOROVOD_NCCL_HOME", str(tmp_path))
    program(tmp_path / "lib64" / "libcudart.so.13", "")
    with pytest.raises(InputError, match=r"libcudart\.so\.12 is not installed"):
        cuda.find_cuda()
    program(runtime := tmp_path / "lib64" / "libcudart.so.12", "")
    assert cuda.find_cuda() == cuda.Cuda(runtime, tmp_path)


def test_the_build_is_of_the_version_that_the_extra_pins():
    assert f'"horovod[tensorflow]=={HOROVOD_VERSION}"' in (ROOT / "setup.py").read_text()
