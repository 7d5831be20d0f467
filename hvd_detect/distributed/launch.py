"""What the launcher tells a process through its environment, before anything heavy is imported."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

# Name, then the variables for size and rank. The innermost launcher is first.
_LAUNCHERS = [
    ("horovodrun", "HOROVOD_SIZE", "HOROVOD_RANK"),
    ("mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("mpirun", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK"),
    ("mpirun", "PMI_SIZE", "PMI_RANK"),
    # Not SLURM_NTASKS, which a single process in a batch script inherits too.
    ("srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
    ("torchrun", "LOCAL_WORLD_SIZE", "LOCAL_RANK"),
]


@dataclass(frozen=True)
class Launch:
    launcher: str = "python"
    size: int = 1
    rank: int = 0
    elastic: bool = False

    @property
    def needs_horovod(self) -> bool:
        return self.size > 1 or self.elastic


def read_launch(environment: Mapping[str, str] = os.environ) -> Launch:
    for launcher, size, rank in _LAUNCHERS:
        if size in environment and rank in environment:
            elastic = launcher == "horovodrun" and environment.get("HOROVOD_ELASTIC") == "1"
            return Launch(launcher, int(environment[size]), int(environment[rank]), elastic)
    return Launch()


def ring_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that make Open MPI and NCCL use a ring, unless the user has set them."""
    variables = {}
    if not any(name.startswith("OMPI_MCA_coll_tuned_") for name in environment):
        variables["OMPI_MCA_coll_tuned_use_dynamic_rules"] = "1"
        variables["OMPI_MCA_coll_tuned_allreduce_algorithm"] = "4"
    if "NCCL_ALGO" not in environment:
        variables["NCCL_ALGO"] = "Ring"
    return variables
