"""A real MLflow server on loopback, and Weights & Biases in its offline mode."""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest
import requests

from hvd_detect.errors import InputError
from hvd_detect.training.job import train
from hvd_detect.training.logging.trackers import logger
from tests.launching import PYTHON, SMALL_GRAPH, environment, records, tiny_request


@pytest.fixture
def port(monkeypatch, tmp_path):
    """A socket on loopback that MLflow is pointed at. Nothing answers there yet."""
    with socket.create_server(("127.0.0.1", 0)) as listening:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{listening.getsockname()[1]}")
        monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        monkeypatch.setenv("WANDB_MODE", "offline")
        for name in ("CACHE", "CONFIG", "DATA"):
            monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb"))
        yield listening


@contextmanager
def mlflow_server(port, folder):
    """Gives a function that calls its REST interface."""
    command = [PYTHON, "-m", "mlflow", "server", "--port", str(port), "--workers", "1"]
    variables = environment() | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    address = os.environ["MLFLOW_TRACKING_URI"]

    def call(name, **content):
        method = "POST" if name.endswith("search") else "GET"
        given = {"json" if method == "POST" else "params": content}
        return requests.request(method, f"{address}/api/2.0/mlflow/{name}", **given).json()

    with subprocess.Popen(command, cwd=folder, env=variables, start_new_session=True) as server:
        try:
            deadline = time.monotonic() + 180
            while server.poll() is None and time.monotonic() < deadline:
                with suppress(requests.ConnectionError):
                    requests.get(f"{address}/health")
                    break
                time.sleep(0.5)
            yield call
        finally:
            os.killpg(server.pid, signal.SIGKILL)


@pytest.mark.lengthy
def test_one_record_lasts_through_an_outage_and_resumes(
    dataset, tmp_path, world, port, capfd, monkeypatch
):
    folder = tmp_path / "run"

    def train_to(step, *more):
        settings = [f"train.steps={step}", "train.eval_every=2", "data.rename.cat=c/../a:t", *more]
        train(tiny_request(dataset, folder, *SMALL_GRAPH, *settings), world)

    with monkeypatch.context() as patch:
        # The server takes the connection, and never answers.
        patch.setitem(logger._LAST_SECONDS, True, 3)
        train_to(2, "train.loggers=[mlflow]")
    assert "mlflow has not received all" in capfd.readouterr().err
    number = port.getsockname()[1]
    port.close()
    with mlflow_server(number, tmp_path) as call:
        for step in (4, 6):
            train_to(step, "train.loggers=[mlflow,wandb]")
        experiment = call("experiments/get-by-name", experiment_name="hvd_detect")["experiment"]
        (found,) = call("runs/search", experiment_ids=[experiment["experiment_id"]])["runs"]
        id = found["info"]["run_id"]
        losses, scores = (
            call("metrics/get-history", run_id=id, metric_key=key)["metrics"]
            for key in ("train/loss", "val/bbox/AP")
        )
        pictures = call("artifacts/list", run_id=id, path="pictures")["files"]
    assert "has not received" not in capfd.readouterr().err
    logged = [(x["step"], x["loss"]) for x in records(folder)]
    assert sorted((x["step"], x["value"]) for x in losses) == logged and len(logged) == 6
    assert sorted(x["step"] for x in scores) == [2, 4, 6] and len(pictures) == 8
    assert found["info"]["status"] == "FINISHED" and found["info"]["run_name"] == "run"
    assert {"key": "train.steps", "value": "4"} in found["data"]["params"]
    assert {"key": "train.steps", "value": "6"} in found["data"]["tags"]

    kept = json.loads((folder / "wandb.json").read_text())
    first, second = (
        x.read_bytes() for x in sorted(folder.glob(f"wandb/offline-*/run-{kept['id']}.wandb"))
    )
    for step, loss in logged:
        assert (repr(loss).encode() in first, repr(loss).encode() in second) == (step < 5, step > 4)


def test_a_tracker_without_an_address_is_named_before_anything_is_written(
    dataset, tmp_path, world, monkeypatch
):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    with pytest.raises(InputError, match="Set MLFLOW_TRACKING_URI"):
        train(tiny_request(dataset, tmp_path / "run", "train.loggers=[mlflow]"), world)
    assert not (tmp_path / "run").exists()
    with pytest.raises(InputError, match="mlflow, wandb, module:name"):
        tiny_request(dataset, tmp_path, "train.loggers=[wand]")
