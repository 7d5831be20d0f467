"""Imports TensorFlow when it is first needed, without its noise."""

import gc
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from typing import Any

_STDERR = 2
# TensorFlow imports this module of Keras's if it can, and otherwise waits until Keras is used.
_EAGER_KERAS_MODULE = "keras.src.optimizers"


@cache
def tensorflow() -> Any:
    """Imports TensorFlow with our defaults for its environment, and returns the module."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # oneDNN is a third faster, but off by default on some CPUs.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    # TensorFlow would otherwise take all the memory of every GPU, in a user's own program too.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    _prefer_packaged_ptxas()
    # The garbage collector would spend a fifth of the import's time on walking its objects.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with held_stderr(), _without_keras():
            import tensorflow as tf
    finally:
        gc.freeze()
        if was_collecting:
            gc.enable()
    tf.get_logger().setLevel("ERROR")
    return tf


@contextmanager
def _without_keras() -> Iterator[None]:
    """Keeps TensorFlow from importing Keras, which brings SciPy and Matplotlib along.

    That takes a third of the import's time, and only a backbone from Keras needs it.
    """
    if _EAGER_KERAS_MODULE in sys.modules:
        yield
        return
    # Python refuses to import a name that stands for None.
    sys.modules[_EAGER_KERAS_MODULE] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[_EAGER_KERAS_MODULE]


def _prefer_packaged_ptxas() -> None:
    """Points XLA to the cuda extra's ptxas. The machine's may be CUDA 13's, which fails a V100."""
    flags = os.environ.get("XLA_FLAGS", "")
    # XLA reads a value that does not start with a hyphen as the name of a file of flags.
    names_a_file = flags.strip() and not flags.strip().startswith("-")
    if names_a_file or "xla_gpu_cuda_data_dir" in flags:
        return
    with suppress(metadata.PackageNotFoundError):
        folder = metadata.distribution("nvidia-cuda-nvcc-cu12").locate_file("nvidia/cuda_nvcc")
        os.environ["XLA_FLAGS"] = f'{flags} --xla_gpu_cuda_data_dir="{folder}"'.strip()


def prepare_for_saved_models() -> None:
    """Turns oneDNN off: without AVX-512, it runs a SavedModel's one image 800 times slower.

    Call this before `tensorflow`. Our own graphs avoid the slow kernel (nn/convolution.py).
    """
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")


@contextmanager
def held_stderr() -> Iterator[None]:
    """Hides what the block writes to stderr, unless it fails or the user wants TensorFlow's log.

    Native libraries log some lines before they have read their log level.
    """
    if os.environ["TF_CPP_MIN_LOG_LEVEL"] != "3":
        yield
        return
    with tempfile.TemporaryFile() as held:
        original = os.dup(_STDERR)
        os.dup2(held.fileno(), _STDERR)
        try:
            try:
                yield
            finally:
                sys.stderr.flush()
                os.dup2(original, _STDERR)
                os.close(original)
        except BaseException:
            held.seek(0)
            sys.stderr.buffer.write(held.read())
            raise
