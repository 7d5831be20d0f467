"""Gives this process its GPU and its share of the cores."""

import ctypes
import os
import socket
from dataclasses import replace
from pathlib import Path

import tensorflow as tf
from tensorflow.python.eager import context

from hvd_detect.distributed import gpu_software
from hvd_detect.distributed.launch import read_launch
from hvd_detect.distributed.placement import Placement, choose_gpu, share_cores
from hvd_detect.errors import InputError

_POLLING_MICROSECONDS = 200


def take_devices(rank: int, local_rank: int, local_size: int) -> Placement:
    """Under a launcher, this must precede TensorFlow's first op, which fixes its devices."""
    cores, launcher_cores = (len(os.sched_getaffinity(pid)) for pid in (0, os.getppid()))
    asked = os.environ.get("HVD_DETECT_THREADS", "")
    if asked and not (asked.isdecimal() and int(asked)):
        raise InputError(f'HVD_DETECT_THREADS must be a number from 1, not "{asked}".')
    granted = os.environ.get("SLURM_CPUS_PER_TASK", "") if read_launch().launcher == "srun" else ""
    threads = int(asked or 0) or share_cores(cores, launcher_cores, local_size, int(granted or 0))
    placement = Placement(rank, socket.gethostname(), threads)
    # A single process may have run ops already, as in a notebook. It then goes on as it began.
    is_late = context.context()._initialized and not read_launch().needs_horovod
    if not is_late:
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        tf.config.threading.set_inter_op_parallelism_threads(min(threads, 2))

    gpus, visible = tf.config.list_physical_devices("GPU"), os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu = choose_gpu(local_rank, len(gpus), visible)
    if gpu is None:
        hidden = visible in ("", "-1", "NoDevFiles")
        unusable = not hidden and any(Path("/dev").glob("nvidia[0-9]*"))
        cause = gpu_software.why_unusable() if unusable else ""
        return replace(placement, unusable_gpu=cause, cpu_has_bfloat16=_cpu_has_bfloat16())
    if not is_late:
        tf.config.set_visible_devices(gpus[gpu.index], "GPU")
        tf.config.experimental.set_memory_growth(gpus[gpu.index], True)
        _poll_less_often()
    details = tf.config.experimental.get_device_details(gpus[gpu.index])
    uuids = tuple(_uuid(index) for index in range(len(gpus)))
    software = gpu_software.find(details["device_name"], details["compute_capability"])
    capability = software.capability[0]
    return replace(placement, gpu=gpu, visible=uuids, capability=capability, software=software)


def keep_float32_exact(precision: str) -> None:
    """A recent GPU would otherwise multiply float32 with ten bits of mantissa."""
    tf.config.experimental.enable_tensor_float_32_execution(precision != "float32")


def _poll_less_often() -> None:
    """While a copy is under way, TensorFlow asks the GPU every 10 µs, which takes a whole core.

    The host runs a step ahead, so a later answer costs nothing. No public call sets this.
    """
    config = context.context()._config or tf.compat.v1.ConfigProto()
    config.gpu_options.polling_active_delay_usecs = _POLLING_MICROSECONDS
    context.context()._config = config


def _cpu_has_bfloat16() -> bool:
    """Whether the CPU has bfloat16 units, and oneDNN is on to use them."""
    flags = Path("/proc/cpuinfo").read_text().split()
    return os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1" and "avx512_bf16" in flags


def _uuid(index: int) -> str:
    """A GPU's UUID, from the driver, since TensorFlow does not pass it on."""
    driver = ctypes.CDLL("libcuda.so.1")
    device, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
    status = driver.cuDeviceGet(ctypes.byref(device), index)
    if status := status or driver.cuDeviceGetUuid_v2(uuid, device):
        raise RuntimeError(f"the CUDA driver gave error {status} for GPU {index}")
    return uuid.raw.hex()
