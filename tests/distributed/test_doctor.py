"""What doctor says of a machine on which something is wrong."""

import json

import pytest

from tests.launching import PYTHON, launcher, run

pytestmark = pytest.mark.lengthy
DOCTOR_JOBS = [PYTHON, "-m", "tests.distributed.doctor_jobs"]


@pytest.fixture(scope="module")
def printed():
    """By doctor on two ranks: first with a faulty overlap, and then with every sum faulty."""
    jobs = [["read_sums_too_early", False], ["doctor"], ["read_sums_too_early", True], ["doctor"]]
    return run([*launcher(2), *DOCTOR_JOBS, json.dumps(jobs)])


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
