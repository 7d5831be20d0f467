"""Hosts come and go, and the result is that of an unbroken run."""

import signal
from itertools import groupby

import pytest

from hvd_detect.runs.checkpoints import saved_steps
from tests.cluster.hosts import wait_until
from tests.cluster.launchers import SCRIPTS, UNDER_WAY
from tests.launching import records


@pytest.fixture
def elastic(start, hostfile, unbroken):
    def start_job(run, *overrides, cooldown="1 2"):
        arguments = unbroken.arguments(run, *overrides)
        return start(SCRIPTS / "elastic.sh", hostfile, *arguments, NIC="eth0", COOLDOWN=cooldown)

    return start_job


def list_hosts(hostfile, *hosts):
    scratch = hostfile.with_name("scratch")
    scratch.write_text("".join(f"{host.name}:1\n" for host in hosts))
    scratch.replace(hostfile)


def world_sizes(run):
    return [size for size, _ in groupby(line["world_size"] for line in records(run))]


def first_and_second(cluster):
    hosts = cluster.alpha, cluster.beta
    return hosts if 0 in cluster.alpha.ranks() else hosts[::-1]


def stop(job, host):
    for rank in host.ranks().values():
        rank.send_signal(signal.SIGUSR1)
    return job.finish()


def test_rank_zero_is_lost_and_comes_back(elastic, cluster, hostfile, run, unbroken):
    job = elastic(run)
    job.wait_for(UNDER_WAY)
    first, second = first_and_second(cluster)
    first.kill_processes()
    list_hosts(hostfile, second)
    job.wait_for("compiled in", count=2)
    list_hosts(hostfile, first, second)
    job.wait_for("compiled in", count=3)
    printed = stop(job, first)
    assert printed.count(f"rank 0 on {first.name} died") == 1
    assert "batch 6 per rank x 1 = 6, 3 per pass" in printed
    assert "are redone" not in printed
    assert world_sizes(run) == [2, 1, 2]
    assert unbroken.check(run) == records(run)[-1]["step"]


def test_a_host_is_given_back_and_the_job_finishes(elastic, cluster, hostfile, run, unbroken):
    job = elastic(run, "train.steps=120")
    job.wait_for(r"step +1/")
    list_hosts(hostfile, first_and_second(cluster)[1])
    assert "Traceback" not in job.finish(status=0)
    assert world_sizes(run) == [2, 1]
    assert unbroken.check(run) == 120 == len(records(run))


@pytest.mark.lengthy
@pytest.mark.parametrize("fault", ["frozen", "cut off"])
def test_a_silent_host_is_left_behind(fault, elastic, cluster, run, unbroken):
    job = elastic(run, "train.stall_seconds=5", cooldown="600 600")
    job.wait_for(UNDER_WAY)
    first, second = first_and_second(cluster)
    if fault == "frozen":
        cluster.rank(1).suspend()
    else:
        cluster.set_link(second, up=False)
    job.wait_for("compiled in", count=2)
    cluster.set_link(second, up=True)
    wait_until(lambda: not second.ranks())
    # The session of sshd there is not ours. It ends when TCP gives up.
    second.kill_processes()
    assert f"no heartbeat from rank 1 on {second.name}" in stop(job, first)
    assert world_sizes(run) == [2, 1]
    assert unbroken.check(run) == records(run)[-1]["step"]


def test_a_survivor_saves_though_too_few_hosts_are_left(start, cluster, hostfile, run, unbroken):
    job = start(SCRIPTS / "elastic.sh", hostfile, *unbroken.arguments(run), NIC="eth0", MIN_NP="2")
    job.wait_for(UNDER_WAY)
    first_and_second(cluster)[0].kill_processes()
    wait_until(lambda: saved_steps(run), 30, lambda: job.printed)
    assert unbroken.check(run) >= records(run)[-1]["step"]


@pytest.mark.lengthy
def test_an_output_folder_that_is_not_shared_is_refused(elastic, cluster, tmp_path):
    private = tmp_path / "private"
    private.mkdir()
    cluster.beta.shell(f"mount -t tmpfs none {private}")
    assert elastic(private / "run").finish().count("storage that all hosts share") == 1
