"""Scores each new checkpoint of a running job, which then need not stop to score itself."""

import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from hvd_detect.config.loading import Settings
from hvd_detect.distributed.world import World
from hvd_detect.errors import RunError
from hvd_detect.evaluation.extras import Extras
from hvd_detect.evaluation.stored_run import Scorer
from hvd_detect.runs import checkpoints
from hvd_detect.runs.folder import WATCH_LOG, read_records, stops_early
from hvd_detect.runs.stored_model import StoredModel
from hvd_detect.runs.summaries import Summaries
from hvd_detect.system import console

_POLL_SECONDS = 2.0


def watch(
    run: Path,
    data: str | None,
    overrides: Settings,
    extras: Extras,
    patience: float,
    world: World,
    show: Callable[[dict[str, Any]], None],
) -> None:
    """Scores checkpoints until the run's last. Where it falls behind, it skips to the newest."""
    scorer, scored, train_patience = None, 0, None

    def has_stopped() -> bool:
        return bool(train_patience) and stops_early(read_records(run), scored, train_patience)

    while step := _wait(run, scored, patience, has_stopped, world):
        checkpoint = checkpoints.checkpoint_path(run, step)
        try:
            trained = world.from_chief(partial(StoredModel.of, checkpoint))
            state = trained.state
            scorer = scorer or Scorer(state, data, overrides, world)
            record = scorer.score(trained, extras)
        except checkpoints.DamagedError:
            # The job may have pruned it meanwhile.
            if world.from_chief(checkpoint.exists):
                raise
            continue
        if record:
            show(record)
            _log(run, record)
        if state.last_step is None and record and not scored:
            console.warn(f"{checkpoint} does not say when its run ends, so --patience decides.")
        if step >= (state.last_step or float("inf")):
            return
        scored, train_patience = step, state.config.train.patience
    if not world.from_chief(has_stopped):
        raise RunError(f"{run} has had no new checkpoint for {patience:g} s (--patience).")


def _wait(
    run: Path, after: int, patience: float, has_stopped: Callable[[], bool], world: World
) -> int | None:
    started = time.monotonic()

    def look() -> tuple[int, bool]:
        is_over = time.monotonic() - started > patience or has_stopped()
        return max(checkpoints.saved_steps(run), default=0), is_over

    newest, overdue = world.from_chief(look)
    if not newest and world.is_chief:
        console.warn(f"{run} has no checkpoint yet. Waiting for one.")
    while newest <= after and not overdue:
        with world.doing("waiting for a checkpoint"):
            time.sleep(_POLL_SECONDS)
        newest, overdue = world.from_chief(look)
    return newest if newest > after else None


def _log(run: Path, record: dict[str, Any]) -> None:
    """Logs scores into files of its own, since the job is writing its own."""
    earlier = [each for each in read_records(run, WATCH_LOG) if each["step"] < record["step"]]
    try:
        lines = (json.dumps(each) + "\n" for each in (*earlier, record))
        checkpoints.write_durably(run / WATCH_LOG, "".join(lines).encode())
        Summaries(run / "tensorboard" / "watch", record["step"]).add_record(record)
    except OSError as error:
        console.warn(f"the scores cannot be kept in {run}: {error.strerror}.")
