"""Which GPU and how many cores a rank takes, and what is wrong with the result. All pure."""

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
    rank: int
    host: str
    threads: int
    gpu: Gpu | None = None
    # The UUIDs of the GPUs that the rank sees. A scheduler may show each rank its own "GPU 0".
    visible: tuple[str, ...] = ()
    capability: int = 0
    software: GpuSoftware | None = None
    # Why TensorFlow sees no GPU, if the host has one that the user has not hidden.
    unusable_gpu: str = ""
    cpu_has_bfloat16: bool = False


def choose_gpu(local_rank: int, count: int, cuda_visible_devices: str | None) -> Gpu | None:
    """A rank's GPU, of the `count` that TensorFlow sees. `review` finds ranks that collide."""
    if count == 0:
        return None
    index = local_rank % count
    labels = cuda_visible_devices.split(",") if cuda_visible_devices else []
    return Gpu(index, labels[index].strip() if index < len(labels) else str(index))


def share_cores(own_cores: int, launcher_cores: int, local_size: int, granted: int = 0) -> int:
    """An equal part of the launcher's cores, but no more than the rank is bound to.

    What a scheduler has `granted` to each task comes first, since under a wrapper such as Apptainer
    the parent is no launcher, and has only this rank's cores.
    """
    if granted:
        return min(own_cores, granted)
    return max(1, min(own_cores, max(own_cores, launcher_cores) // local_size))


def review(placements: Sequence[Placement], with_nccl: bool) -> list[str]:
    """Reviews the ranks' devices. Returns warnings, and raises where training cannot work."""
    warnings = _unusable_gpus(placements)
    for each in placements:
        if each.software and (faults := each.software.faults()):
            raise InputError(f"{each.host} has {each.software.describe()}.\n" + "\n".join(faults))
    on_cpu = [each for each in placements if each.gpu is None]
    if on_cpu and len(on_cpu) < len(placements):
        require_usable_gpus(placements)
        raise InputError(
            f"rank {on_cpu[0].rank} on {on_cpu[0].host} sees no GPU, while other ranks do. Give "
            "each rank a GPU, or hide them all with CUDA_VISIBLE_DEVICES= to train on CPUs."
        )
    for host, ranks in _by_host(placements).items():
        gpus = {uuid for each in ranks for uuid in each.visible}
        taken = {each.visible[each.gpu.index] for each in ranks if each.gpu}
        if gpus and len(taken) < len(ranks):
            raise InputError(
                f"{host} runs {len(ranks)} ranks on {len(taken)} GPU(s). Each rank needs its own: "
                f"start {len(taken)} there, and raise train.batch_per_rank for a larger batch. "
                "To train on CPUs, set CUDA_VISIBLE_DEVICES= (empty)."
            )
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
    if len(placements) > 1 and not on_cpu and not with_nccl:
        warnings.append(
            "Horovod was built without NCCL, so gradients travel through the CPU, which is slow. "
            "Run: python -m hvd_detect.build_horovod --nccl"
        )
    return warnings


def require_usable_gpus(placements: Sequence[Placement]) -> None:
    """For a new run, which would take days on the CPUs. Scoring and resuming are only warned."""
    for fault in _unusable_gpus(placements):
        raise InputError(f"{fault}\nTo train without it, set CUDA_VISIBLE_DEVICES= (empty).")


def _unusable_gpus(placements: Sequence[Placement]) -> list[str]:
    causes = {each.host: each.unusable_gpu for each in placements if each.unusable_gpu}
    return [
        f"{host} has an NVIDIA GPU that TensorFlow cannot use: {x}" for host, x in causes.items()
    ]


def automatic_settings(
    placements: Sequence[Placement], model: ModelConfig
) -> dict[str, str | bool]:
    """What `auto` means here: the precision that the oldest device runs fast, and XLA on GPUs."""
    capability, on_gpu = min(each.capability for each in placements), bool(placements[0].gpu)
    is_plain = spec_of(model).has_plain_convolutions(model)
    has_bfloat16 = capability >= 8 or (is_plain and all(x.cpu_has_bfloat16 for x in placements))
    precision = "bfloat16" if has_bfloat16 else "float16" if capability == 7 else "float32"
    return {
        # Sixteen bits cannot hold an 8-bit grid exactly.
        "train.precision": "float32" if model.quantisation.enabled else precision,
        "train.xla": on_gpu and not has_norm(model, "sync"),
    }


def describe(placements: Sequence[Placement], backend: str) -> str:
    hosts = _by_host(placements)
    parts = [f"{counted(len(placements), 'rank')} on {counted(len(hosts), 'host')}, {backend}"]
    for host, ranks in hosts.items():
        labels = [each.gpu.label for each in ranks if each.gpu]
        cores = f"CPU, {counted(ranks[0].threads, 'thread')} per rank"
        parts.append(f"{host}: {'GPU ' + ', '.join(labels) if labels else cores}")
    return "    ".join(parts)


def _by_host(placements: Sequence[Placement]) -> dict[str, list[Placement]]:
    hosts = defaultdict(list)
    for placement in placements:
        hosts[placement.host].append(placement)
    return hosts
