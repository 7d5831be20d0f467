"""A run's output folder. Only rank 0 makes one of these."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hvd_detect.config.loading import RUN_HEADER, to_yaml
from hvd_detect.config.schema import Config
from hvd_detect.errors import ExplainedError, InputError, RunError
from hvd_detect.migrations import is_same_validation_data
from hvd_detect.runs import checkpoints
from hvd_detect.runs.checkpoints import State, Tensors, write_durably
from hvd_detect.system import console

Record = dict[str, Any]

LOG, WATCH_LOG = "metrics.jsonl", "watch.jsonl"
_MAIN_SCORES = "keypoints/AP", "segm/AP", "bbox/AP", "top1"
_WRITTEN = ["config.yaml", LOG, WATCH_LOG, "translation.txt", "timeline.json"]
_WRITTEN += ["pictures/val-[0-9].jpg", "mlflow.json", "wandb.json"]


def stored_config(run: Path) -> Path | None:
    """The run's config.yaml. Raises if the folder holds a file that a run would overwrite."""
    path = run / "config.yaml"
    if run.exists() and not run.is_dir():
        raise InputError(f"--output {run} is a file. Give a folder.")
    ours = checkpoints.saved_steps(run) or (
        path.exists() and RUN_HEADER.encode() in path.read_bytes()
    )
    for file in () if ours else (x for name in _WRITTEN for x in run.glob(name)):
        raise InputError(f"{file} is not a run's, and would be overwritten. Use another --output.")
    return path if path.exists() else None


def read_records(run: Path, name: str = LOG) -> list[Record]:
    path = run / name
    # What follows the last line end was cut off by a kill.
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    records = []
    for number, line in enumerate(lines, 1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except ValueError as error:
            raise InputError(f"{path}, line {number} is not JSON. Delete that line.") from error
    return records


def comparable(records: list[Record]) -> list[Record]:
    """The evaluations on the same validation data as the last."""
    evaluations = [each for each in records if each["kind"] == "val"]
    return [each for each in evaluations if is_same_validation_data(each, evaluations[-1])]


def best_record(records: list[Record], saved_steps: list[int]) -> Record | None:
    """The best evaluation that has a checkpoint, on the validation data of the last."""
    scored = [each for each in comparable(records) if each["step"] in saved_steps]
    return max(scored, key=lambda each: [each.get(key, 0) for key in _MAIN_SCORES], default=None)


def main_score(record: Record) -> float:
    """An evaluation's keypoint or mask AP, or else its box AP, or else its top-1."""
    return next((record[key] for key in _MAIN_SCORES if key in record), 0.0)


def stops_early(records: list[Record], step: int, patience: int | None) -> bool:
    """Whether the evaluation at `step` is at least the `patience`th since the best."""
    evaluations = comparable(records) if patience else []
    if not (patience and evaluations and evaluations[-1]["step"] == step):
        return False
    scores = list(map(main_score, evaluations))
    return len(scores) - 1 - scores.index(max(scores)) >= patience


def chosen_checkpoint(run: Path, best: bool) -> Path:
    if not best:
        return checkpoints.find_checkpoint(run)
    record = best_record(read_records(run), checkpoints.saved_steps(run))
    if record is None:
        raise InputError(f"{run} has no checkpoint that was scored in training. Leave out --best.")
    return checkpoints.checkpoint_path(run, record["step"])


class RunFolder:
    def __init__(self, path: Path, config: Config, first_step: int, finished: bool = False) -> None:
        """Forgets what was logged from `first_step` on: those steps are about to be redone."""
        self.path, self._keep = path, config.train.keep_checkpoints
        logged = read_records(path)
        records = [record for record in logged if record["step"] < first_step]
        if len(records) < len(logged):
            console.say(
                f"the last job got to step {logged[-1]['step']}, but left no good checkpoint after "
                f"step {first_step - 1}: the steps between are redone"
            )
        with writing_to(path, InputError):
            path.mkdir(parents=True, exist_ok=True)
            if not finished:
                write_durably(path / "config.yaml", (RUN_HEADER + to_yaml(config)).encode())
            write_durably(path / LOG, b"".join(map(json_line, records)))

    @property
    def evaluations(self) -> list[Record]:
        return [record for record in read_records(self.path) if record["kind"] == "val"]

    @property
    def best(self) -> Record | None:
        return best_record(self.evaluations, checkpoints.saved_steps(self.path))

    def prune(self, sparing: int | None = None) -> None:
        """Keeps the newest checkpoints, each validation set's best, and one that may become it."""
        records, steps = self.evaluations, checkpoints.saved_steps(self.path)
        ends = {each.get("val_checksum"): end for end, each in enumerate(records, 1)}.values()
        bests = (best_record(records[:end], steps) for end in ends)
        kept = {sparing, *(best["step"] for best in bests if best)}
        for step in steps[: -self._keep]:
            if step not in kept:
                with writing_to(self.path):
                    checkpoints.remove_checkpoint(self.path, step)


def save_checkpoint(run: Path, state: State, weights: Tensors, optimizer: Tensors) -> None:
    with writing_to(run):
        checkpoints.write_checkpoint(run, state, weights, optimizer)


@contextmanager
def writing_to(run: Path, kind: type[ExplainedError] = RunError) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        steps = checkpoints.saved_steps(run)
        then = (
            f"it resumes after step {steps[-1]}, which is unharmed" if steps else "it starts anew"
        )
        raise kind(
            f"cannot write to {run}: {error.strerror or error}. Make room or allow writing, then "
            f"run the same command: {then}."
        ) from error


def json_line(record: Record) -> bytes:
    return json.dumps(record).encode() + b"\n"
