"""The way back to an earlier checkpoint, for a run that has diverged."""

import shlex
from contextlib import closing
from pathlib import Path

from hvd_detect.errors import InputError
from hvd_detect.runs import checkpoints
from hvd_detect.runs.folder import read_records, writing_to
from hvd_detect.runs.lock import RunLock
from hvd_detect.system import console

# A loss has blown up once it exceeds the lowest earlier loss by this factor.
_BLOW_UP_FACTOR = 2


def way_back(run: Path) -> str:
    """Returns advice for a run whose loss is not finite: its last checkpoints may be bad too."""
    steps = checkpoints.saved_steps(run)
    if not steps:
        return ""
    # A line's loss is from before its step's update, so a later line must vouch for a checkpoint.
    last_low_loss = _last_step_with_low_loss(run)
    sound_step = max((step for step in steps if step < last_low_loss), default=0)
    command = shlex.join(
        ["python", "-m", "hvd_detect.train", f"--output={run}", f"--rewind={sound_step}"]
    )
    if sound_step:
        place = f"step {sound_step}, the last after which the loss was still low"
    else:
        place = "the start"
    return (
        f"\nThe same command would resume from step {steps[-1]}, which may be past saving. To go "
        f"back to {place}, first run:\n  {command}"
    )


def _last_step_with_low_loss(run: Path) -> int:
    lowest_loss = float("inf")
    last_step = 0
    for record in read_records(run):
        if record["kind"] != "train":
            continue
        lowest_loss = min(lowest_loss, record["loss"])
        if record["loss"] <= _BLOW_UP_FACTOR * lowest_loss:
            last_step = record["step"]
    return last_step


def rewind(run: Path, step: int) -> None:
    """Sets the checkpoints after `step` aside, so that the run's command resumes from there."""
    # This refuses a path without a run, where the lock would otherwise make a folder.
    checkpoints.find_checkpoint(run)
    with closing(RunLock(run)) as lock:
        lock.take()
        steps = checkpoints.saved_steps(run)
        if step and step not in steps:
            listed = ", ".join(map(str, [0, *steps]))
            raise InputError(f"{run} has no checkpoint of step {step}. --rewind takes: {listed}")
        with writing_to(run, InputError):
            for saved_step in reversed(steps):
                if saved_step > step:
                    new_path = checkpoints.set_aside(run, saved_step, "abandoned")
                    console.say(f"step {saved_step} is now {new_path}")
    outlook = f"resumes after step {step}" if step else "starts anew"
    console.say(f"The run's command now {outlook}. Add the settings that you want to change.")
