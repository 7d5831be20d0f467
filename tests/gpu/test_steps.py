"""What a step asks of a GPU, counted on the stand-in for CUDA, and the GPUs that are refused."""

import json
from types import SimpleNamespace

import pytest

from hvd_detect.runs import checkpoints
from tests.gpu.launching import on_gpus, run_jobs
from tests.launching import PYTHON, TRAIN, mpirun, records, run, train_arguments

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("steps")]
RETINANET = ["train.precision=auto", "model.norm=frozen", "model.frozen_stages=3", "data.buckets=1"]
# A device that is far slower than its host, whatever else the machine is doing.
SLOW_KERNELS, SLOW_LINK = [2e-3, 1e-8], [0, 2e-6]


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, dataset):
    """With the NCCL build: counted steps, and then a run that is scored, saved and resumed."""
    folder = tmp_path_factory.mktemp("nccl")
    arguments = train_arguments(dataset, folder / "run", *RETINANET, "train.checkpoint_every=0")
    jobs = [["steps", str(folder / "steps.json"), [[SLOW_KERNELS, 9], [SLOW_LINK, 5]], *arguments]]
    without_overlap = [*arguments, "train.overlap=false"]
    jobs += [["steps", str(folder / "plain.json"), [[SLOW_KERNELS, 5]], *without_overlap]]
    jobs += [["train", *arguments, "train.steps=14", "train.eval_every=12"]]
    jobs += [["train", *without_overlap, "train.steps=15", "train.eval_every=0"]]
    printed = run_jobs([*on_gpus(2), *mpirun(2)], jobs)
    slow_kernels, slow_link = json.loads((folder / "steps.json").read_text())
    (plain,) = json.loads((folder / "plain.json").read_text())
    print(slow_kernels, plain)
    return SimpleNamespace(
        run=folder / "run", printed=printed, step=slow_kernels, link=slow_link, no_overlap=plain
    )


def test_two_ranks_train_score_save_and_resume_over_nccl(two_ranks):
    assert "NCCL ring" in two_ranks.printed and "GPU 0, 1" in two_ranks.printed
    assert "all-reduce in float16" in two_ranks.printed
    assert [line["step"] for line in records(two_ranks.run)] == list(range(1, 16))
    assert [line["step"] for line in records(two_ranks.run, "val")] == [12, 14]
    assert checkpoints.saved_steps(two_ranks.run) == [12, 14, 15]


def test_the_host_never_waits_for_the_device_and_reads_a_few_numbers(two_ranks):
    step = two_ranks.step
    assert (step["idle_spells"], step["synchronisations"], step["copies_to_host"]) == (0, 0, 1)
    assert step["bytes_to_host"] < 100
    images = 3 * 64 * 64 * 3
    assert images * 0.7 < step["bytes_to_device"] < images * 1.1


def test_all_buckets_but_the_last_travel_during_the_backward_pass_in_half_the_bytes(two_ranks):
    step = two_ranks.step
    assert (step["buckets"], step["all_reduces"], step["hidden_all_reduces"]) == (4, 5, 3)
    assert 0 < step["all_reduce_bytes"] - step["gradient_bytes"] < 1000


def test_without_overlap_all_gradients_travel_at_once_after_the_pass(two_ranks):
    step = two_ranks.no_overlap
    # The second all-reduce is that of the totals.
    assert (step["buckets"], step["all_reduces"], step["hidden_all_reduces"]) == (1, 2, 0)
    assert step["all_reduce_bytes"] == two_ranks.step["all_reduce_bytes"]


def test_the_update_waits_for_every_bucket(two_ranks):
    # Only the all-reduces take any time, and the host reads what follows the update.
    sums = two_ranks.link["gradient_bytes"] / 2
    assert two_ranks.link["seconds"] > 0.9 * sums * SLOW_LINK[1]


def test_without_xla_micro_batches_leave_the_images_on_the_gpu(dataset, tmp_path):
    settings = [*RETINANET, "train.xla=false", "train.micro_batch=2"]
    arguments = train_arguments(dataset, tmp_path / "run", *settings)
    run_jobs(on_gpus(), [["steps", str(tmp_path / "steps.json"), [[[], 3]], *arguments]])
    (step,) = json.loads((tmp_path / "steps.json").read_text())
    # Without XLA, whole numbers and the conditions of loops do go to the host.
    assert 0 < step["bytes_to_host"] < 48 * 64 * 3


@pytest.mark.parametrize(
    ("command", "machine", "message"),
    [
        (TRAIN, {"STAND_IN_CAPABILITY": 100}, "cannot compile for that GPU"),
        (
            [PYTHON, "-m", "hvd_detect.doctor"],
            {"STAND_IN_CAPABILITY": 70, "STAND_IN_CUDNN": 91200},
            "a driver for CUDA 12.9, cuDNN 9.12 and ptxas 12.",
        ),
    ],
)
def test_a_gpu_that_cannot_work_is_refused_at_the_start(command, machine, message, tmp_path):
    assert message in run([*on_gpus(**machine), *command], status=2, cwd=tmp_path)
    assert not any(tmp_path.iterdir())
