import os
import shutil

import pytest

from tests.cluster.hosts import Cluster, Job


@pytest.fixture(scope="session")
def standing_cluster(tmp_path_factory):
    tools = ("ip", "nsenter", "ssh", "/usr/sbin/sshd", "mpirun")
    if os.geteuid() or not all(map(shutil.which, tools)):
        pytest.fail(f"the cluster tests need root, and {', '.join(tools)}; see .ci/run")
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.connect()
        yield cluster
    finally:
        for host in cluster.hosts:
            host.close()


@pytest.fixture
def cluster(standing_cluster):
    yield standing_cluster
    for host in standing_cluster.hosts:
        host.kill_processes()
    for host in (standing_cluster.alpha, standing_cluster.beta):
        standing_cluster.set_link(host, up=True)


@pytest.fixture
def start(cluster, tmp_path):
    return lambda *words, **variables: Job(cluster, words, tmp_path, **variables)


@pytest.fixture
def hostfile(tmp_path):
    path = tmp_path / "the hosts"
    path.write_text("alpha slots=1\nbeta slots=1\n")
    return path


@pytest.fixture
def run(tmp_path):
    """A run's folder, with a name that each launcher has to pass on whole."""
    return tmp_path / 'it\'s a "run" $HOME; *'


@pytest.fixture(scope="session")
def unbroken(dataset, world, tmp_path_factory):
    from tests.cluster.unbroken import Unbroken  # imports TensorFlow, so it follows the world

    return Unbroken(dataset, world, tmp_path_factory.mktemp("unbroken"))
