"""Prove a machine or a cluster before training on it. Start it as you would start train:

  horovodrun -np 4 python -m hvd_detect.doctor

It lists the ranks, checks and times the all-reduce, and compares a short training on all ranks
with the same on one. If they disagree, it tries train.overlap=false. It writes no file and
downloads nothing.
"""

from hvd_detect.cli.command import Parser, run_command
from hvd_detect.distributed.startup import start_world


def parser() -> Parser:
    return Parser("doctor", __doc__)


def main() -> None:
    parser().parse_args()
    world = start_world(stall_seconds=60)
    from hvd_detect.diagnostics.doctor_checks import run_checks  # imports TensorFlow

    run_checks(world)


if __name__ == "__main__":
    run_command(main)
