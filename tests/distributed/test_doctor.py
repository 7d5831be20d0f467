"""What doctor and train say of a machine on which something is wrong."""

import json
import re

import pytest

from hvd_detect.horovod_build.wheel import HOROVOD_VERSION
from tests.launching import PYTHON, SMALL_GRAPH, launcher, run, train_arguments

pytestmark = pytest.mark.lengthy
DOCTOR_JOBS = [PYTHON, "-m", "tests.distributed.doctor_jobs"]


@pytest.fixture(scope="module")
def printed(tmp_path_factory, dataset):
    """By two ranks: a training, doctor with a faulty overlap, and doctor with every sum faulty.

    Rank 1 finds the record of a Horovod that an earlier release built.
    """
    folder = tmp_path_factory.mktemp("doctor")
    record = folder / "rank1" / f"horovod-{HOROVOD_VERSION}.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: horovod\nVersion: {HOROVOD_VERSION}\n")
    (record / "WHEEL").write_text("Wheel-Version: 1.0\n")
    rank = "${OMPI_COMM_WORLD_RANK:-$HOROVOD_RANK}"
    own_path = ["sh", "-c", f'PYTHONPATH="{folder}/rank{rank}:$PYTHONPATH" exec "$@"', "sh"]

    jobs = [["train", *train_arguments(dataset, folder / "run", "train.steps=1", *SMALL_GRAPH)]]
    jobs += [["read_sums_too_early", False], ["doctor"], ["read_sums_too_early", True], ["doctor"]]
    return run([*launcher(2), *own_path, *DOCTOR_JOBS, json.dumps(jobs)])


def test_train_and_doctor_name_the_rank_whose_horovod_is_out_of_date(printed):
    # Once by the training, and once by each run of doctor.
    assert len(re.findall(r"the Horovod build at rank 1 on \S+ is out of date", printed)) == 3
    assert "python -m hvd_detect.build_horovod" in printed


def test_steps_that_disagree_only_with_the_overlap_get_the_setting_named(printed):
    error = printed.split("doctor failed:")[1]
    assert "the steps disagree; trying them with train.overlap=false" in printed
    assert "2 ranks against one: step 5: the replicas have drifted apart" in error
    assert "With train.overlap=false: losses differ by" in error
    assert "Add train.overlap=false to every training here" in error


def test_steps_that_disagree_either_way_are_not_blamed_on_the_overlap(printed):
    error = printed.split("doctor failed:")[2]
    assert "with the overlap and without it" in error
    assert "Add train.overlap=false" not in error
    assert "All checks passed" not in printed
