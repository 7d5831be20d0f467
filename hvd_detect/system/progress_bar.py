"""A progress bar that suits a terminal, a log and a launcher."""

import sys
from typing import Any

from tqdm import tqdm

from hvd_detect.system import console

_SECONDS_BETWEEN_LINES = 10


class _Lines:
    """Takes a progress bar as whole lines, which a launcher's tags and a log do not garble."""

    @staticmethod
    def write(text: str) -> None:
        if text.strip():
            console.say(text.strip())


def progress_bar(is_alone: bool, **options: Any) -> tqdm:
    """`is_alone`: no launcher stands between this process and the terminal."""
    if is_alone and sys.stderr.isatty():
        return tqdm(**options)
    as_lines = {"file": _Lines, "mininterval": _SECONDS_BETWEEN_LINES, "ascii": True}
    return tqdm(**options | as_lines)
