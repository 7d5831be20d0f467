"""Runs doctor on a faulty machine: python -m tests.distributed.doctor_jobs JSON

As tests/jobs.py, whose functions it adds to.
"""

from hvd_detect.cli.command import run_command
from hvd_detect.errors import RunError
from tests import jobs


def doctor(world):
    """Prints the error that doctor ends with. Its model is one whose graph is quick to build."""
    from hvd_detect.diagnostics import doctor_checks

    doctor_checks._SETTINGS |= {"model.norm": "frozen", "model.frozen_stages": 4}
    try:
        doctor_checks.run_checks(world)
    except RunError as error:
        if world.is_chief:
            print(f"doctor failed: {error}", flush=True)


def read_sums_too_early(_, also_without_overlap):
    """From here on, the update sees a rank's own first bucket in place of its sum."""
    from hvd_detect.training.step import graph as step

    class EarlySum(step.GradientSum):
        def __init__(self, world, count):
            super().__init__(world, count)
            self.is_faulty = count > 1 or also_without_overlap

        def __call__(self, buckets, *others):
            sums, totals = super().__call__(buckets, *others)
            if self.is_faulty:
                sums[0] = buckets[0] + 0 * sums[0]
            return sums, totals

    step.GradientSum = EarlySum


if __name__ == "__main__":
    jobs.doctor = doctor
    jobs.read_sums_too_early = read_sums_too_early
    run_command(jobs.main)
