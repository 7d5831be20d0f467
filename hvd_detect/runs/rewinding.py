"""The way back to an earlier checkpoint, for a run that has diverged."""

import shlex
from contextlib import closing
from pathlib import Path

from hvd_detect.errors import InputError
from hvd_detect.runs import checkpoints
from hvd_detect.runs.folder import read_records, writing_to
from hvd_detect.system import console
from hvd_detect.runs.lock import RunLock

# A loss that is so many times the least before it has blown up.
_BLOWN_UP = 2


def way_back(run: Path) -> str:
    """Advice for a run whose loss is no longer finite. Its last checkpoints may be wrecked too."""
    if not (steps := checkpoints.saved_steps(run)):
        return ""
    least, sound_until = float("inf"), 0
    for record in (each for each in read_records(run) if each["kind"] == "train"):
        least = min(least, record["loss"])
        if record["loss"] <= _BLOWN_UP * least:
            sound_until = record["step"]
    # A line's loss is from before its step's update, so a later line must vouch for a checkpoint.
    step = max((each for each in steps if each < sound_until), default=0)
    command = shlex.join(
        ["python", "-m", "hvd_detect.train", f"--output={run}", f"--rewind={step}"]
    )
    place = f"step {step}, the last after which the loss was still low" if step else "the start"
    return (
        f"\nThe same command would resume from step {steps[-1]}, which may be past saving. To go "
        f"back to {place}, first run:\n  {command}"
    )


def rewind(run: Path, step: int) -> None:
    """Sets the checkpoints after `step` aside, so that the run's command resumes from there."""
    checkpoints.find_checkpoint(run)
    with closing(RunLock(run, None)) as lock:
        lock.take()
        steps = checkpoints.saved_steps(run)
        if step and step not in steps:
            listed = ", ".join(map(str, [0, *steps]))
            raise InputError(f"{run} has no checkpoint of step {step}. --rewind takes: {listed}")
        with writing_to(run, InputError):
            for later in (each for each in reversed(steps) if each > step):
                console.say(f"step {later} is now {checkpoints.set_aside(run, later, 'abandoned')}")
    then = f"resumes after step {step}" if step else "starts anew"
    console.say(f"The run's command now {then}. Add the settings that you want to change.")
