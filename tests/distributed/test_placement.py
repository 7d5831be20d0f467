import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvd_detect.config.keys import updated
from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.distributed.gpu_software import GpuSoftware
from hvd_detect.distributed.launch import Launch, read_launch, ring_variables
from hvd_detect.distributed.placement import (
    Gpu,
    Placement,
    automatic_settings,
    choose_gpu,
    describe,
    review,
    share_cores,
)
from hvd_detect.errors import InputError
from hvd_detect.training.planning.plan import make_plan
from tests.launching import LEARN, tiny_request


@pytest.mark.parametrize(
    ("local_rank", "count", "visible", "expected"),
    [
        (0, 4, None, Gpu(0, "0")),
        (3, 4, None, Gpu(3, "3")),
        (1, 2, "4,6", Gpu(1, "6")),
        (0, 2, "3, 1", Gpu(0, "3")),
        (1, 2, "GPU-aa,GPU-bb", Gpu(1, "GPU-bb")),
        (3, 1, "5", Gpu(0, "5")),
        (2, 1, "0", Gpu(0, "0")),
        (0, 0, "", None),
        (1, 0, None, None),
    ],
)
def test_a_rank_takes_the_gpu_of_its_local_rank(local_rank, count, visible, expected):
    assert choose_gpu(local_rank, count, visible) == expected


def host(ranks, gpus, name="node1", own=False):
    """With `own`, a scheduler shows each rank a single GPU, and calls it 0."""
    uuids = tuple(f"{name}-{index}" for index in range(gpus))
    seen = [uuids[rank : rank + 1] if own else uuids for rank in range(ranks)]
    return [
        Placement(rank, name, 1, choose_gpu(rank, len(seen[rank]), None), seen[rank])
        for rank in range(ranks)
    ]


@given(st.integers(1, 16), st.integers(1, 16))
def test_ranks_and_gpus_that_do_not_match_get_a_message(ranks, gpus):
    if ranks > gpus:
        with pytest.raises(InputError, match=f"node1 runs {ranks} ranks on {gpus} GPU"):
            review(host(ranks, gpus), with_nccl=True)
    else:
        idle = [f"{gpus - ranks} of the {gpus} GPUs on node1 will be idle"] * (ranks < gpus)
        assert [text.partition(".")[0] for text in review(host(ranks, gpus), True)] == idle


def test_a_scheduler_may_show_each_rank_its_own_gpu():
    assert review(host(4, 4, own=True) + host(2, 2, "node2"), with_nccl=True) == []


def test_gpus_without_nccl_get_a_warning():
    assert "without NCCL" in review(host(2, 2), with_nccl=False)[0]
    assert review(host(1, 1), with_nccl=False) == review(host(4, 0), with_nccl=False) == []


def test_a_host_without_a_gpu_among_gpu_hosts_is_refused():
    with pytest.raises(InputError, match="on node2 sees no GPU"):
        review(host(1, 1) + host(1, 0, "node2"), with_nccl=True)


def test_a_gpu_that_tensorflow_cannot_use_stops_a_new_run_only(finished, dataset, tmp_path):
    placements = [Placement(0, "node1", 4, unusable_gpu="no driver")]
    with pytest.raises(InputError, match="cannot use: no driver"):
        make_plan(tiny_request(dataset, tmp_path), placements)
    assert make_plan(tiny_request(dataset, finished, *LEARN), placements).start.step
    assert "no driver" in review(placements, False)[0]


@pytest.mark.parametrize(
    ("capability", "driver", "cudnn", "ptxas", "fixes"),
    [
        ((9, 0), (12, 5), (9, 12), (12, 9), []),
        ((8, 0), (12, 2), (9, 12), (13, 0), []),
        ((7, 5), (12, 2), (9, 12), None, []),
        ((9, 0), (12, 4), (9, 12), (12, 9), ["release 555"]),
        ((8, 0), (11, 8), (9, 12), (11, 8), ["release 525", "nvidia-cuda-nvcc-cu12"]),
        ((7, 0), (12, 9), (9, 10), (12, 9), []),
        ((7, 0), (12, 9), (9, 11), (13, 0), ["cudnn-cu12==9.10.2.21", "nvidia-cuda-nvcc-cu12"]),
        ((10, 0), (13, 0), (9, 12), (12, 9), ["H100"]),
    ],
)
def test_each_mismatch_of_gpu_and_software_has_its_fix(capability, driver, cudnn, ptxas, fixes):
    faults = GpuSoftware("a GPU", capability, driver, cudnn, ptxas).faults()
    assert all(fix in fault for fix, fault in zip(fixes, faults, strict=True))


def test_under_a_container_a_task_keeps_the_cores_that_slurm_gave_it():
    assert share_cores(8, 8, 8, granted=8) == 8


def test_the_summary_lists_each_hosts_gpus():
    assert describe(host(2, 2) + host(2, 2, "node2"), "NCCL ring") == (
        "4 ranks on 2 hosts, NCCL ring    node1: GPU 0, 1    node2: GPU 0, 1"
    )


@pytest.mark.parametrize(
    ("capabilities", "precision"), [((9, 8), "bfloat16"), ((8, 7), "float16"), ((8, 6), "float32")]
)
def test_the_oldest_gpu_decides_the_precision(capabilities, precision):
    placements = [Placement(0, "a", 1, Gpu(0, "0"), capability=each) for each in capabilities]
    suited = {"train.precision": precision, "train.xla": True}
    assert automatic_settings(placements, ModelConfig()) == suited
    quantised = updated(ModelConfig(), {"quantisation.enabled": True, "norm": "sync"})
    assert list(automatic_settings(placements, quantised).values()) == ["float32", False]


def test_cpus_use_bfloat16_only_if_all_have_it():
    fast, plain = (Placement(0, "a", 1, cpu_has_bfloat16=has) for has in (True, False))
    assert list(automatic_settings([fast, fast], ModelConfig()).values()) == ["bfloat16", False]
    assert automatic_settings([fast, plain], ModelConfig())["train.precision"] == "float32"


@pytest.mark.parametrize(
    ("backbone", "precision"), [("dinov2_small_adapter", "bfloat16"), ("mobilenet_v2", "float32")]
)
def test_cpus_use_bfloat16_only_for_backbones_that_gain_from_it(backbone, precision):
    cpu = Placement(0, "a", 1, cpu_has_bfloat16=True)
    assert automatic_settings([cpu], ModelConfig(backbone=backbone))["train.precision"] == precision


@pytest.mark.parametrize(
    ("own", "launcher", "ranks", "threads"),
    [(16, 16, 4, 4), (2, 2, 4, 1), (2, 16, 4, 2), (8, 16, 4, 4)],
)
def test_ranks_share_out_the_cores(own, launcher, ranks, threads):
    assert share_cores(own, launcher, ranks) == threads


def test_the_innermost_launcher_counts():
    batch_script = {"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}
    assert read_launch(batch_script) == Launch()
    step = batch_script | {"SLURM_STEP_NUM_TASKS": "2"}
    assert read_launch(step) == Launch("srun", 2, 0)
    mpi = step | {"OMPI_COMM_WORLD_SIZE": "8", "OMPI_COMM_WORLD_RANK": "5"}
    assert read_launch(mpi) == Launch("mpirun", 8, 5)


def test_the_users_choice_of_algorithm_stands():
    assert ring_variables({})["NCCL_ALGO"] == "Ring"
    chosen = {"NCCL_ALGO": "Tree", "OMPI_MCA_coll_tuned_allreduce_algorithm": "6"}
    assert ring_variables(chosen) == {}
