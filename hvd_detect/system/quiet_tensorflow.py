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


@cache
def tensorflow() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # It is off by default on some CPUs, and a third faster.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    # Otherwise it takes all the memory of every GPU, in a user's own program too.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    _prefer_packaged_ptxas()
    # The collector would walk the import's objects again and again, for a fifth of its time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with held_stderr():
            import tensorflow as tf
    finally:
        gc.freeze()
        if was_collecting:
            gc.enable()
    tf.get_logger().setLevel("ERROR")
    return tf


def _prefer_packaged_ptxas() -> None:
    """XLA would take the machine's ptxas before the cuda extra's, and CUDA 13's fails on a V100."""
    flags = os.environ.get("XLA_FLAGS", "")
    # Flags that do not start with a hyphen are a file's name.
    if "xla_gpu_cuda_data_dir" in flags or not (flags.strip() or "-").startswith("-"):
        return
    with suppress(metadata.PackageNotFoundError):
        folder = metadata.distribution("nvidia-cuda-nvcc-cu12").locate_file("nvidia/cuda_nvcc")
        os.environ["XLA_FLAGS"] = f'{flags} --xla_gpu_cuda_data_dir="{folder}"'.strip()


def prepare_for_saved_models() -> None:
    """Turns oneDNN off: without AVX-512, it runs a SavedModel's one image 800 times slower.

    Call this before `tensorflow`. Our own graphs go round that (nn/convolution.py).
    """
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")


@contextmanager
def held_stderr() -> Iterator[None]:
    """Holds back what libraries log before they read their log level, unless they fail."""
    if os.environ["TF_CPP_MIN_LOG_LEVEL"] != "3":
        yield
        return
    with tempfile.TemporaryFile() as held:
        original = os.dup(2)
        os.dup2(held.fileno(), 2)
        try:
            try:
                yield
            finally:
                sys.stderr.flush()
                os.dup2(original, 2)
                os.close(original)
        except BaseException:
            held.seek(0)
            sys.stderr.buffer.write(held.read())
            raise
