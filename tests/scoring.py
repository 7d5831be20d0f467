"""Scores a run as `evaluate` does, in the world that the test is in."""

from hvd_detect.cli.opening import open_model
from hvd_detect.evaluation.scoring import score_opened


def score_run(run, world, best=False):
    """Returns a `val` record on rank 0, and None on the other ranks."""
    return score_opened(world.from_chief(lambda: open_model(run, best)), None, {}, world)
