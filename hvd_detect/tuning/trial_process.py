"""The subprocesses in which a rank's trials train.

Each trial has a fresh process, so that it leaves nothing behind for the next, and running out of
memory ends only that trial. It is forked from a server that has imported TensorFlow but has never
started it, which saves that import. Both are killed by the kernel when their parent dies.
"""

import math
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from hvd_detect.config import extensions
from hvd_detect.distributed import failure
from hvd_detect.distributed.preemption import listen
from hvd_detect.distributed.startup import start_world_for
from hvd_detect.errors import DivergedError, OutOfMemoryError, StoppedError
from hvd_detect.evaluation.metrics.intervals import Bootstrap
from hvd_detect.runs.folder import Record, read_records
from hvd_detect.system import console
from hvd_detect.system.child_processes import STOP_SIGNALS, die_with_parent
from hvd_detect.system.quiet_tensorflow import tensorflow
from hvd_detect.training.logging.loggers import Logger, RunInfo
from hvd_detect.training.planning.request import Request
from hvd_detect.tuning.folder import TRIAL_LOG
from hvd_detect.tuning.schedule import PARTS
from hvd_detect.tuning.trials import Outcome

if TYPE_CHECKING:
    from hvd_detect.distributed.world import World

_ACTIVITY_SECONDS = 1


class Task(NamedTuple):
    """What a rank sends to have a trial trained. The trial's folder must exist."""

    request: Request
    extensions: list[str]
    metric: str
    wants_resamples: bool


class Started(NamedTuple):
    """The trial's process would now save on a stop signal."""

    process: int


class Busy(NamedTuple):
    """The trial has moved on to other work, so it is not stuck."""

    label: str
    serial: int


class AtRung(NamedTuple):
    """The trial waits for its answer: True to go on, False to end, or None to pause."""

    rung_scores: tuple[float, ...]


class Interrupted(NamedTuple):
    """The trial has ended without an outcome, by an error or by a stop."""

    text: str
    status: int
    is_stop: bool


class Exited(NamedTuple):
    """The trial's process is gone. A negative code is that of the signal which has killed it."""

    code: int


Event = Started | Busy | AtRung | Outcome | Interrupted | Exited


class _Channel:
    """The trial's end of the connection to its rank, on which any thread may send."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.Lock()

    def send(self, event: Event) -> None:
        with self._sending:
            self._connection.send(event)

    def ask(self, question: AtRung) -> bool | None:
        self.send(question)
        return self._connection.recv()


class _PoorTrialError(Exception):
    """Ends the training of a trial that the search has given up."""


class _Rungs(Logger):
    """Reports the first score at or after each rung, and waits to hear whether the run goes on."""

    awaits_scores = True

    def __init__(self, channel: _Channel, metric: str) -> None:
        self._channel = channel
        self._metric = metric
        self._rung_scores: tuple[float, ...] = ()
        self._last_step = 0

    def start(self, run: RunInfo) -> None:
        self._last_step = run.last_step
        # A resumed trial may have been killed before it had its answer.
        for record in _evaluations(run.folder):
            self.scores(record)

    def scores(self, record: Record) -> None:
        rungs_passed = record["step"] * PARTS // self._last_step
        new_rungs = rungs_passed - len(self._rung_scores)
        if not new_rungs or record["step"] >= self._last_step:
            return
        self._rung_scores += (_score(record, self._metric),) * new_rungs
        goes_on = self._channel.ask(AtRung(self._rung_scores))
        if goes_on is None:
            raise StoppedError("stopped with the search.")
        if not goes_on:
            raise _PoorTrialError


def serve(descriptor: int, rank_process: int) -> None:
    """Forks a process for each task that comes through the descriptor, until that is closed."""
    _die_with(rank_process)
    # A scheduler sends its signal to every process. It is for the rank and the trial to act on.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    tensorflow()
    connection = Connection(descriptor)
    server_process = os.getpid()
    with suppress(EOFError):
        while True:
            task = connection.recv()
            # A trial that was killed at a rung has left its answer unread.
            if not isinstance(task, Task):
                continue
            trial_process = os.fork()
            if trial_process == 0:
                _die_with(server_process)
                _run(task, _Channel(connection))
            _, status = os.waitpid(trial_process, 0)
            connection.send(Exited(os.waitstatus_to_exitcode(status)))


def _die_with(parent: int) -> None:
    die_with_parent()
    # The parent may have died before the kernel was told.
    if os.getppid() != parent:
        os._exit(1)


def _run(task: Task, channel: _Channel) -> NoReturn:
    """The whole life of a trial's process."""
    failure.report_through(lambda *ending: channel.send(Interrupted(*ending)))
    try:
        with (task.request.output / TRIAL_LOG).open("ab") as log:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())
        # When the host's memory runs out, the kernel should kill a trial and spare the ranks.
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        listen()
        channel.send(Started(os.getpid()))
        channel.send(_train(task, channel))
    except BaseException as error:
        failure.fail(error)
    failure.end(None, status=0)


def _train(task: Task, channel: _Channel) -> Outcome:
    """Trains as `train` does on one rank. The rank adds the rung scores to the outcome."""
    extensions.allow(task.extensions)
    request = replace(task.request, loggers=(_Rungs(channel, task.metric),), started=time.time())
    world = start_world_for(request.settings)
    threading.Thread(target=_report_activity, args=[world, channel], daemon=True).start()
    from hvd_detect.training.job import train  # imports what needs the devices to be chosen

    def last_score() -> float:
        return _score(_evaluations(request.output)[-1], task.metric)

    try:
        train(request, world)
        resamples = _resampled_scores(task, world) if task.wants_resamples else ()
    except _PoorTrialError:
        console.say("stopped early, since the search's earlier trials were well ahead by now")
        return Outcome("stopped_early", last_score())
    except DivergedError as error:
        console.error(str(error))
        return Outcome("diverged", message=str(error).partition(". ")[0])
    except (OutOfMemoryError, MemoryError, tensorflow().errors.ResourceExhaustedError) as error:
        console.error(str(error) or "out of memory")
        advice = str(error) if isinstance(error, OutOfMemoryError) else ""
        return Outcome("out_of_memory", message=advice)
    return Outcome("finished", last_score(), resamples=resamples)


def _resampled_scores(task: Task, world: "World") -> tuple[float, ...]:
    """Returns how far the score moves on each resample. All trials have the same resamples."""
    from hvd_detect.evaluation.optional_outputs import NO_OPTIONAL_OUTPUTS
    from hvd_detect.evaluation.scoring import Scorer
    from hvd_detect.inference.opened_model import open_checkpoint

    model = open_checkpoint(task.request.output, best=False)
    scorer = Scorer(model, data=None, overrides={}, world=world)
    scorer.score(NO_OPTIONAL_OUTPUTS)
    split, rescore = scorer.rescorer()
    deviations = Bootstrap(split).deviations(split, rescore).get(task.metric, ())
    # A resample without any object has no score, in any trial.
    return tuple(float(each) for each in deviations if not math.isnan(each))


def _report_activity(world: "World", channel: _Channel) -> None:
    reported = None
    while True:
        activity = world.activity
        if activity != reported:
            channel.send(Busy(activity.label, activity.serial))
            reported = activity
        time.sleep(_ACTIVITY_SECONDS)


def _evaluations(run: Path) -> list[Record]:
    return [record for record in read_records(run) if record["kind"] == "val"]


def _score(record: Record, metric: str) -> float:
    # Validation images without any object give no score.
    return record.get(metric) or 0.0
