"""Command lines for two ranks, on the hosts alpha and beta."""

from tests.launching import PYTHON, ROOT

SCRIPTS = ROOT / "launch"
FAULT = [PYTHON, "-m", "tests.cluster.faults"]
GLOO = ["horovodrun", "--gloo", "--disable-cache", "--network-interface", "eth0", "-np", 2]
GLOO += ["-H", "alpha:1,beta:1"]
MPI = ["mpirun", "--host", "alpha:1,beta:1", "--bind-to", "none", "-x", "PYTHONPATH"]
# The line of a step well into the run.
UNDER_WAY = r"step +8/"
