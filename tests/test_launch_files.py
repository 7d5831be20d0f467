"""What can be checked of launch/ without a cluster."""

import os
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from hvd_detect import train
from hvd_detect.training.planning.request import make_request
from tests.launching import ROOT, run

LAUNCH = ROOT / "launch"
MPIJOB = yaml.safe_load((LAUNCH / "mpijob.yaml").read_text())


def test_ci_runs_each_step_of_the_dockerfile():
    steps = re.findall(r"^RUN (.*)", (LAUNCH / "Dockerfile").read_text(), re.M)
    assert steps == [step for step in (ROOT / ".ci/run").read_text().splitlines() if step in steps]
    assert "make install" in steps


def test_the_mpijob_gives_train_a_valid_command_and_each_slot_a_gpu():
    pods = MPIJOB["spec"]["mpiReplicaSpecs"]
    launcher, worker = (pods[name]["template"]["spec"]["containers"][0] for name in pods)
    assert launcher["command"][-2:] == ["-m", "hvd_detect.train"]
    make_request(**vars(train.parser().parse_intermixed_args(launcher["args"])))
    assert worker["resources"]["limits"]["nvidia.com/gpu"] == MPIJOB["spec"]["slotsPerWorker"]


def closed(schema):
    """Kubernetes drops a key that it does not know. Here, that is an error."""
    if not isinstance(schema, dict):
        return schema
    extra = {"additionalProperties": False} if "properties" in schema and "type" in schema else {}
    return extra | {key: closed(value) for key, value in schema.items()}


@pytest.mark.skipif(
    "MPIJOB_CRD" not in os.environ,
    reason="set MPIJOB_CRD to the MPI Operator's manifests/base/kubeflow.org_mpijobs.yaml",
)
def test_the_mpijob_fits_the_operators_schema():
    definition = yaml.safe_load(Path(os.environ["MPIJOB_CRD"]).read_text())["spec"]
    versions = {f"{definition['group']}/{each['name']}": each for each in definition["versions"]}
    schema = closed(versions[MPIJOB["apiVersion"]]["schema"]["openAPIV3Schema"])
    jsonschema.validate(MPIJOB, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(MPIJOB | {"spec": MPIJOB["spec"] | {"slotsPerWorkr": 4}}, schema)


def discover(path, status=0):
    return run(["env", f"HOSTFILE={path}", LAUNCH / "discover_hosts.sh"], status)


def test_a_hostfile_is_read_however_it_was_typed(tmp_path):
    text = "\ufeff# ours\r\n node-1.lan  slots = 4 max_slots=8 # new\r\n\r\n10.0.0.2:2"
    (tmp_path / "hosts").write_bytes(text.encode())
    assert discover(tmp_path / "hosts") == "node-1.lan:4\n10.0.0.2:2\n"


@pytest.mark.parametrize("line", ["node2", "node2 slots=0", "node2:4 node3:4", "-oX=y:1"])
def test_a_line_without_one_host_and_its_slots_is_named(line, tmp_path):
    (tmp_path / "hosts").write_text(f"node1:4\n{line}\n")
    printed = discover(tmp_path / "hosts", status=2)
    assert "hosts, line 2: " in printed and "node1:4" not in printed


def test_a_slurm_job_with_gpus_but_no_cpus_for_them_is_told_the_flags(tmp_path):
    job = ["SLURM_JOB_ID=7", "SLURM_GPUS_ON_NODE=4", "SLURM_CPUS_ON_NODE=1"]
    printed = run(["env", *job, "bash", LAUNCH / "slurm.sbatch"], status=2, cwd=tmp_path)
    assert "--ntasks-per-node=4" in printed
