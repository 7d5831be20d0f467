"""The kinds of failure that are explained in words instead of a traceback."""

import difflib
from collections.abc import Iterable


class ExplainedError(Exception):
    """A failure whose message names the cause and the fix."""

    exit_status = 1
    # Tells launch/slurm.sbatch how the job ended. A crash leaves it empty.
    ending = ""


class InputError(ExplainedError):
    """The user's config, data, files or command line are wrong."""

    exit_status = 2
    ending = "refused"


class RunError(ExplainedError):
    """The work cannot go on, though the input looked right."""


class RankError(RunError):
    """Something befell this one rank, so the message names it and its host."""


class SavedAndStoppedError(RunError):
    """A signal has ended the run, after a checkpoint."""

    ending = "saved"


class StoppedError(RankError):
    """A signal has ended the job, at a time when it had nothing to save."""

    ending = "stopped"


def suggestion(word: str, known: Iterable[str], closeness: float = 0.6) -> str:
    """A sentence that offers the nearest known word, with a leading space; or nothing."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=closeness)
    return f' Did you mean "{by_lower_case[nearest[0]]}"?' if nearest else ""
