"""Every fault ends the whole job, with its cause named once and no process left behind."""

import re
import time

import pytest

from hvd_detect.runs import checkpoints
from hvd_detect.training.job import train
from hvd_detect.training.planning.request import make_request
from tests.cluster.hosts import wait_until
from tests.cluster.launchers import FAULT, GLOO, MPI, SCRIPTS, UNDER_WAY
from tests.launching import TRAIN

STALL, OFTEN = "train.stall_seconds=5", "train.checkpoint_every=3"


def errors(printed):
    """Ours. horovodrun adds a RuntimeError."""
    return re.findall(r"\berror: (.*)", printed)


def resume(run, world, steps=3):
    last = checkpoints.saved_steps(run)[-1]
    train(make_request(None, None, None, str(run), [f"train.steps={last + steps}"]), world)
    return last + steps


@pytest.mark.parametrize(("launcher", "rank", "host"), [(GLOO, 1, "beta"), (MPI, 0, "alpha")])
def test_a_killed_rank_ends_the_job(launcher, rank, host, start, cluster, run, unbroken, world):
    # A checkpoint by the clock is all that this run has.
    job = start(*launcher, *TRAIN, *unbroken.arguments(run, "train.checkpoint_seconds=0.3"))
    job.wait_for(r"step +30/")
    cluster.rank(rank).kill()
    (error,) = errors(job.finish(seconds=60))
    assert error.startswith(f"rank {rank} on {host} died")
    assert checkpoints.saved_steps(run)[-1] > 10
    assert resume(run, world) == unbroken.check(run)


@pytest.mark.parametrize(("launcher", "rank", "host"), [(GLOO, 1, "beta"), (MPI, 0, "alpha")])
def test_a_frozen_rank_ends_the_job(launcher, rank, host, start, cluster, run, unbroken):
    job = start(*launcher, *TRAIN, *unbroken.arguments(run, STALL, OFTEN))
    job.wait_for(UNDER_WAY)
    cluster.rank(rank).suspend()
    (error,) = errors(job.finish(seconds=60))
    assert error.startswith(f"no heartbeat from rank {rank} on {host} for 5 s")
    assert unbroken.check(run) >= 6


@pytest.mark.lengthy
@pytest.mark.parametrize("mpi", [False, True])
def test_a_cut_link_ends_the_job_on_both_sides(mpi, start, cluster, hostfile, run, unbroken):
    command = [SCRIPTS / "mpi.sh", hostfile] if mpi else [*GLOO, *TRAIN]
    job = start(*command, *unbroken.arguments(run, STALL, OFTEN), SSH_SECONDS="10")
    job.wait_for(UNDER_WAY)
    cluster.set_link(cluster.beta, up=False)
    wait_until(lambda: job.process.poll() and not cluster.beta.ranks(), 90, lambda: job.printed)
    (error,) = errors(job.printed)
    assert error.startswith("no heartbeat from rank 1 on beta")
    # The session of sshd and MPI's daemon there are not ours. They end when TCP gives up.
    cluster.beta.kill_processes()
    cluster.assert_nothing_is_left()
    assert unbroken.check(run) >= 6


@pytest.mark.lengthy
def test_a_job_that_is_suspended_as_a_whole_goes_on(start, cluster, run, unbroken):
    job = start(*MPI, *TRAIN, *unbroken.arguments(run, STALL, "train.steps=40"))
    job.wait_for(UNDER_WAY)
    ranks = [cluster.rank(0), cluster.rank(1)]
    for rank in ranks:
        rank.suspend()
    time.sleep(8)
    for rank in ranks:
        rank.resume()
    job.finish(status=0)
    assert unbroken.check(run) == 40


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("out_of_memory", r"rank 1 on beta: step 8: out of memory\. Set train\.micro_batch"),
        ("bug_on_every_rank", r"rank (0 on alpha|1 on beta): Traceback"),
        ("stuck_reading", r"rank 1 on beta has been reading images for step \d+ for 5 s"),
    ],
)
def test_a_fault_within_a_rank_ends_the_job(fault, message, start, run, unbroken):
    # TensorFlow waits ten seconds for memory before it gives up.
    stall = [] if fault == "out_of_memory" else [STALL]
    job = start(*MPI, *FAULT, fault, *unbroken.arguments(run, OFTEN, *stall))
    (error,) = errors(job.finish(status=1))
    assert re.match(message, error)
    assert unbroken.check(run) >= 6


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("fault", "launcher", "message"),
    [
        ("never_starts", MPI, "rank 0 on alpha: the other ranks did not all join in 60 s"),
        ("never_starts", GLOO, "rank 0 on alpha: the other ranks did not all join in 60 s"),
        ("first_all_reduce_hangs", MPI, "all ranks have waited 60 s .* in the first all-reduce"),
        ("endless_download", MPI, "rank 0 on alpha has been loading the weights for 20 s"),
    ],
)
def test_the_start_has_deadlines(fault, launcher, message, start, run, unbroken):
    arguments = unbroken.arguments(run, STALL, "train.slow_work_seconds=20")
    (error,) = errors(start(*launcher, *FAULT, fault, *arguments).finish())
    assert re.match(message, error)


@pytest.mark.lengthy
def test_slow_honest_work_is_no_stall(start, run, unbroken):
    arguments = unbroken.arguments(run, "train.stall_seconds=4", "train.steps=2")
    start(*MPI, *FAULT, "slow_honest_work", *arguments, "train.eval_every=2").finish(status=0)
    assert unbroken.check(run) == 2


def test_a_kill_during_a_save_costs_the_steps_since_the_last(start, run, unbroken, world, capsys):
    start(*MPI, *FAULT, "killed_while_saving", *unbroken.arguments(run, OFTEN)).finish()
    assert (run / "checkpoints" / ".partial" / "weights.safetensors").exists()
    assert resume(run, world) == unbroken.check(run) == 9
    assert "but left no good checkpoint after step 6" in capsys.readouterr().out


@pytest.mark.lengthy
def test_a_full_disk_costs_the_steps_since_the_last_save(start, cluster, tmp_path, unbroken, world):
    disk, run = tmp_path / "disk", tmp_path / "larger disk"
    disk.mkdir()
    room = round(2.6 * unbroken.checkpoint_bytes)
    cluster.alpha.shell(f"mount -t tmpfs -o size={room} none {disk}")
    (error,) = errors(start(*MPI, *TRAIN, *unbroken.arguments(disk, OFTEN)).finish(status=1))
    assert "No space left on device" in error and "resumes after step 6" in error
    cluster.alpha.shell(f"cp -a {disk} '{run}'; umount {disk}")
    assert not (run / "checkpoints" / ".partial").exists()
    assert resume(run, world) == unbroken.check(run) == 9
