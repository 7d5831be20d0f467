"""Patches Horovod's Python files, so that a launch starts sooner and ends with the right status.

`horovod.cmake` patches the C++ files. It cannot patch these, which are in the wheel before it runs.
"""

from pathlib import Path

from hvd_detect.errors import RunError

# To learn its backends, horovodrun would import TensorFlow, once for each of them.
_KNOWN_BACKENDS = """\
def gloo_built(verbose=False):
    return True


def mpi_built(verbose=False):
    return {with_mpi}


"""
_AFTER_THE_BACKENDS = "@_cache\ndef nccl_built("

# This one layer would have every rank import Keras.
_LAYER_IMPORT = "from horovod.tensorflow.sync_batch_norm import SyncBatchNormalization\n"
_LAZY_LAYER_IMPORT = f"""\
def __getattr__(name):
    if name != "SyncBatchNormalization":
        raise AttributeError(f"module {{__name__!r}} has no attribute {{name!r}}")
    {_LAYER_IMPORT}\
    return SyncBatchNormalization
"""

# When horovodrun stops a rank, two threads wait for its shell. If this wait takes the exit status,
# `subprocess` gives the other thread 0, and a stopped job seems to have finished.
_SHELL_EXEC = "horovod/runner/common/util/safe_shell_exec.py"
_WAIT_FOR_SHELL = """\
    try:
        p.wait(timeout=GRACEFUL_TERMINATION_TIME_S)
    except psutil.TimeoutExpired:
"""
# The other thread ends the process once the shell has ended, so the sleep delays nothing.
_WAIT_WITHOUT_REAPING = """\
    time.sleep(GRACEFUL_TERMINATION_TIME_S)
    if p.is_running():
"""


def patch_python(unpacked_wheel: Path, with_mpi: bool) -> None:
    backends = _KNOWN_BACKENDS.format(with_mpi=with_mpi) + _AFTER_THE_BACKENDS
    _replace(unpacked_wheel, "horovod/common/util.py", _AFTER_THE_BACKENDS, backends)
    _replace(unpacked_wheel, "horovod/tensorflow/__init__.py", _LAYER_IMPORT, _LAZY_LAYER_IMPORT)
    _replace(unpacked_wheel, _SHELL_EXEC, _WAIT_FOR_SHELL, _WAIT_WITHOUT_REAPING)


def _replace(root: Path, file: str, old: str, new: str) -> None:
    text = (root / file).read_text(encoding="utf-8")
    if old not in text:
        raise RunError(
            f"Horovod's {file} cannot be patched, since it lacks {old!r}. "
            "Check that pip fetches Horovod's source as it was published."
        )
    (root / file).write_text(text.replace(old, new), encoding="utf-8")
