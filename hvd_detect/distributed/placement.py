"""Chooses each rank's GPU and cores, and reviews the result. Nothing here touches a device."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.distributed.gpu_software import GpuSoftware
from hvd_detect.errors import InputError
from hvd_detect.models.registry import has_norm, spec_of
from hvd_detect.system.console import counted


@dataclass(frozen=True)
class Gpu:
    index: int  # among those that this process sees
    label: str  # as the user numbers it


@dataclass(frozen=True)
class Placement:
    """Where a rank runs, and on which devices."""

    rank: int
    host: str
    threads: int
    gpu: Gpu | None = None
    # The UUIDs of the GPUs that the rank sees. A scheduler may show each rank its own "GPU 0".
    visible: tuple[str, ...] = ()
    capability: int = 0  # the GPU's major compute capability, or 0 without a GPU
    software: GpuSoftware | None = None
    # Why TensorFlow sees no GPU, if the host has one that the user has not hidden.
    unusable_gpu: str = ""
    cpu_has_bfloat16: bool = False


def choose_gpu(local_rank: int, count: int, cuda_visible_devices: str | None) -> Gpu | None:
    """Picks a rank's GPU from the `count` that TensorFlow sees. `review` finds any collision."""
    if count == 0:
        return None
    index = local_rank % count
    labels = cuda_visible_devices.split(",") if cuda_visible_devices else []
    label = labels[index].strip() if index < len(labels) else str(index)
    return Gpu(index, label)


def share_cores(own_cores: int, launcher_cores: int, local_size: int, granted: int = 0) -> int:
    """Returns an equal part of the launcher's cores, but no more than the rank is bound to.

    If a scheduler has `granted` cores to each task, that number replaces the equal part. Under a
    wrapper such as Apptainer, the parent process is no launcher, and has only this rank's cores.
    """
    if granted:
        return min(own_cores, granted)
    equal_part = max(own_cores, launcher_cores) // local_size
    return max(1, min(own_cores, equal_part))


def review(placements: Sequence[Placement], with_nccl: bool) -> list[str]:
    """Reviews the ranks' devices. Returns warnings, and raises where training cannot work."""
    warnings = _unusable_gpus(placements)
    for each in placements:
        if each.software is None:
            continue
        if faults := each.software.faults():
            raise InputError(f"{each.host} has {each.software.describe()}.\n" + "\n".join(faults))
    on_cpu = [each for each in placements if each.gpu is None]
    if on_cpu and len(on_cpu) < len(placements):
        require_usable_gpus(placements)
        raise InputError(
            f"rank {on_cpu[0].rank} on {on_cpu[0].host} sees no GPU, while other ranks do. Give "
            "each rank a GPU, or hide them all with CUDA_VISIBLE_DEVICES= to train on CPUs."
        )
    for host, ranks in _by_host(placements).items():
        warnings += _review_host(host, ranks)
    if len(placements) > 1 and not on_cpu and not with_nccl:
        warnings.append(
            "Horovod was built without NCCL, so gradients travel through the CPU, which is slow. "
            "Run: python -m hvd_detect.build_horovod --nccl"
        )
    return warnings


def _review_host(host: str, ranks: Sequence[Placement]) -> list[str]:
    """Reviews the ranks of one host. Returns warnings, and raises if ranks share a GPU."""
    gpus = {uuid for each in ranks for uuid in each.visible}
    taken = {each.visible[each.gpu.index] for each in ranks if each.gpu}
    if gpus and len(taken) < len(ranks):
        raise InputError(
            f"{host} runs {len(ranks)} ranks on {len(taken)} GPU(s). Each rank needs its own: "
            f"start {len(taken)} there, and raise train.batch_per_rank for a larger batch. "
            "To train on CPUs, set CUDA_VISIBLE_DEVICES= (empty)."
        )
    warnings = []
    if len(gpus) > len(taken):
        warnings.append(
            f"{len(gpus) - len(taken)} of the {len(gpus)} GPUs on {host} will be idle. "
            f"Start one rank for each: horovodrun -np {len(gpus)} python -m ..."
        )
    if any(each.software and not each.software.ptxas for each in ranks):
        warnings.append(
            f"{host} has no ptxas, with which XLA compiles. If the first step fails, run: "
            "pip install nvidia-cuda-nvcc-cu12"
        )
    return warnings


def require_usable_gpus(placements: Sequence[Placement]) -> None:
    """Raises if TensorFlow cannot use a host's GPU, since a new run would take days on the CPUs.

    Scoring and resuming get only the warning of `review`.
    """
    if faults := _unusable_gpus(placements):
        raise InputError(f"{faults[0]}\nTo train without it, set CUDA_VISIBLE_DEVICES= (empty).")


def _unusable_gpus(placements: Sequence[Placement]) -> list[str]:
    causes = {each.host: each.unusable_gpu for each in placements if each.unusable_gpu}
    return [
        f"{host} has an NVIDIA GPU that TensorFlow cannot use: {cause}"
        for host, cause in causes.items()
    ]


def automatic_settings(
    placements: Sequence[Placement], model: ModelConfig
) -> dict[str, str | bool]:
    """Returns what `auto` means on these devices, for the precision and for XLA."""
    on_gpu = placements[0].gpu is not None
    return {
        "train.precision": _automatic_precision(placements, model),
        "train.xla": on_gpu and not has_norm(model, "sync"),
    }


def _automatic_precision(placements: Sequence[Placement], model: ModelConfig) -> str:
    """Returns the precision that the job's oldest device runs fast."""
    if model.quantisation.enabled:
        # Sixteen bits cannot hold an 8-bit grid exactly.
        return "float32"
    capability = min(each.capability for each in placements)
    if capability >= 8:
        return "bfloat16"
    cpus_have_bfloat16 = all(each.cpu_has_bfloat16 for each in placements)
    if cpus_have_bfloat16 and spec_of(model).has_plain_convolutions(model):
        return "bfloat16"
    if capability == 7:
        return "float16"
    return "float32"


def describe(placements: Sequence[Placement], backend: str) -> str:
    """Returns one line that lists the ranks, the backend and each host's devices."""
    hosts = _by_host(placements)
    parts = [f"{counted(len(placements), 'rank')} on {counted(len(hosts), 'host')}, {backend}"]
    for host, ranks in hosts.items():
        labels = [each.gpu.label for each in ranks if each.gpu]
        if labels:
            parts.append(f"{host}: GPU {', '.join(labels)}")
        else:
            parts.append(f"{host}: CPU, {counted(ranks[0].threads, 'thread')} per rank")
    return "    ".join(parts)


def _by_host(placements: Sequence[Placement]) -> dict[str, list[Placement]]:
    hosts = defaultdict(list)
    for placement in placements:
        hosts[placement.host].append(placement)
    return hosts
