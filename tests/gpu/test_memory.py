"""A batch that does not fit a GPU, on the stand-in for CUDA."""

import pytest

from tests.gpu.launching import on_gpus, run_jobs
from tests.launching import mpirun, records, train_arguments

pytestmark = pytest.mark.gpu
LARGE_IMAGES = ["data.size=512", "data.buckets=1", "model.norm=frozen", "model.frozen_stages=5"]
# For 32 images, the stem's map alone then takes 540 MB.
LARGE_IMAGES += ["model.backbone_width=64"]
# Rank 1's GPU is the small one.
SMALL_GPU = ["sh", "-c", '[ $OMPI_COMM_WORLD_RANK = 0 ] || export "$0"; exec "$@"']
SMALL_GPU += ["STAND_IN_MEMORY_MB=825"]  # of which TensorFlow leaves 225 alone


def test_all_ranks_lower_the_micro_batch_when_one_runs_out_of_memory(dataset, tmp_path):
    settings = [*LARGE_IMAGES, "train.batch_per_rank=32", "train.steps=2"]
    arguments = train_arguments(dataset, tmp_path, *settings)
    printed = run_jobs([*on_gpus(2), *mpirun(2), *SMALL_GPU], [["train", *arguments]])
    assert "32 images at once do not fit" in printed and "train.micro_batch=16" in printed
    assert [(line["step"], line["global_batch"]) for line in records(tmp_path)] == [
        (1, 64),
        (2, 64),
    ]
