"""Each tracker's own calls. Its usual variables, such as WANDB_PROJECT, apply."""

import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from hvd_detect.runs.folder import Record
from hvd_detect.runs.summaries import scalars_of

_PROJECT = "hvd_detect"


class Client(Protocol):
    id: str

    def describe(self, settings: Mapping[str, Any]) -> None: ...
    def log(self, records: Sequence[Record]) -> None: ...
    def show(self, pictures: Sequence[Path], step: int) -> None: ...
    def end(self, finished: bool) -> None: ...


class MlflowClient:
    def __init__(self, id: str | None, name: str, folder: Path) -> None:
        # It would otherwise try for minutes, where we try again ourselves.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        self._client = client = mlflow.MlflowClient()
        if id and self._exists(id):
            client.update_run(id, "RUNNING")
        else:
            title = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
            experiment = os.environ.get("MLFLOW_EXPERIMENT_ID")
            if not experiment:
                found = client.get_experiment_by_name(title)
                experiment = found.experiment_id if found else client.create_experiment(title)
            id = client.create_run(experiment, run_name=name).info.run_id
        self.id = str(id)

    def _exists(self, id: str) -> bool:
        """Whether the server has the run. It may have been deleted, or be on another server."""
        from mlflow import MlflowException

        try:
            return self._client.get_run(id).info.lifecycle_stage == "active"
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def describe(self, settings: Mapping[str, Any]) -> None:
        """Sends the settings. MLflow's parameters cannot change, so a changed one becomes a tag."""
        from mlflow.entities import Param, RunTag

        had = self._client.get_run(self.id).data.params
        texts = {_mlflow_name(key): str(value) for key, value in settings.items()}
        self._client.log_batch(
            self.id,
            params=[Param(key, text) for key, text in texts.items() if key not in had],
            tags=[RunTag(key, text) for key, text in texts.items() if had.get(key, text) != text],
        )

    def log(self, records: Sequence[Record]) -> None:
        from mlflow.entities import Metric

        now = round(time.time() * 1000)
        metrics = [
            Metric(_mlflow_name(name), value, now, record["step"])
            for record in records
            for name, value in scalars_of(record).items()
        ]
        self._client.log_batch(self.id, metrics)

    def show(self, pictures: Sequence[Path], step: int) -> None:
        for picture in pictures:
            self._client.log_artifact(self.id, str(picture), "pictures")

    def end(self, finished: bool) -> None:
        self._client.set_terminated(self.id, "FINISHED" if finished else "KILLED")


class WandbClient:
    def __init__(self, id: str | None, name: str, folder: Path) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        for key, value in {"PROJECT": _PROJECT, "NAME": name, "DIR": str(folder)}.items():
            os.environ.setdefault(f"WANDB_{key}", value)
        import wandb

        self._run = wandb.init(id=id, resume="allow", settings=wandb.Settings(console="off"))
        # Its own counter refuses a step that a resumed run redoes, and scores that come late.
        self._run.define_metric("*", step_metric="step")
        self.id = self._run.id

    def describe(self, settings: Mapping[str, Any]) -> None:
        self._run.config.update(dict(settings), allow_val_change=True)

    def log(self, records: Sequence[Record]) -> None:
        for record in records:
            self._run.log(scalars_of(record) | {"step": record["step"]})

    def show(self, pictures: Sequence[Path], step: int) -> None:
        import wandb

        self._run.log({"detections": [wandb.Image(str(x)) for x in pictures], "step": step})

    def end(self, finished: bool) -> None:
        self._run.finish(exit_code=0 if finished else 1)


# Each takes the id that the run had there before, its name and its folder.
CLIENTS: dict[str, Callable[[str | None, str, Path], Client]] = {
    "mlflow": MlflowClient,
    "wandb": WandbClient,
}


def _mlflow_name(name: str) -> str:
    """Respells a name for MLflow, which takes few signs, and only normalised paths."""
    parts = re.sub(r"[^\w./ -]", "_", name)[-240:].split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)
