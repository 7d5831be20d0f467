"""A progress bar that suits a terminal, a log and a launcher."""

import sys
from typing import Any

from tqdm import tqdm

from hvd_detect.system import console

_SECONDS_BETWEEN_LINES = 10


class _WholeLines:
    """A file for tqdm that prints each update as a line, which a launcher or a log can take."""

    @staticmethod
    def write(text: str) -> None:
        if text.strip():
            console.say(text.strip())


def progress_bar(is_alone: bool, **options: Any) -> tqdm:
    """Returns a bar that redraws itself on a terminal, and prints occasional lines elsewhere.

    `is_alone` says that no launcher stands between this process and the terminal.
    """
    if is_alone and sys.stderr.isatty():
        return tqdm(**options)
    options.update(file=_WholeLines, mininterval=_SECONDS_BETWEEN_LINES, ascii=True)
    return tqdm(**options)
