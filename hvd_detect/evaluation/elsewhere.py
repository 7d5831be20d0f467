"""Scores in a process of its own. In a thread, scoring would keep the GIL from training.

`multiprocessing` is not used: to fork is unsafe under MPI and CUDA, and to spawn would run a user's
script a second time.
"""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from hvd_detect.data.example import Split
from hvd_detect.errors import RunError
from hvd_detect.evaluation import detector_scores
from hvd_detect.evaluation.predictions import Prediction

_SET_PARENT_DEATH_SIGNAL = 1


def score(
    split: Split,
    predictions: Sequence[Prediction],
    limit: int,
    masks: bool,
    sigmas: Sequence[float] = (),
) -> dict[str, Any]:
    """As `detector_scores.score`."""
    # In a session of its own, it is spared a Ctrl-C that has the job save.
    done = subprocess.run(
        [sys.executable, "-m", __name__],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        input=pickle.dumps(
            (split, predictions, limit, True, masks, sigmas), pickle.HIGHEST_PROTOCOL
        ),
        capture_output=True,
        start_new_session=True,
    )
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip() or "Is the host out of memory?"
        raise RunError(
            f"scoring ended with status {done.returncode}. {cause}\nRun the same command to "
            "resume, or add train.eval_every=0 to go on without scores."
        )
    return pickle.loads(done.stdout)


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    sys.stdout.buffer.write(pickle.dumps(detector_scores.score(*pickle.load(sys.stdin.buffer))))
