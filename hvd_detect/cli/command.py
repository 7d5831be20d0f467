"""What all commands share: argument errors and the exit status."""

import argparse
import io
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from hvd_detect.config import extensions
from hvd_detect.config.loading import parse_overrides
from hvd_detect.config.schema import DataConfig
from hvd_detect.data.formats.reading import READING_KEYS
from hvd_detect.distributed.failure import fail
from hvd_detect.errors import InputError, RunError
from hvd_detect.system import console


class _AllowImport(argparse.Action):
    def __call__(self, parser: object, namespace: object, module: Any, flag: object = None) -> None:
        extensions.allow([module])


def _score(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f'takes a score from 0 to 1, not "{text}".')


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(
            f"python -m hvd_detect.{command}",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            # A shortened flag would stop working when a later release adds its twin.
            allow_abbrev=False,
        )

    def add_run(self) -> None:
        meaning = "a run's folder, one of its checkpoints, pretrained:NAME or a published file"
        self.add_argument("run", metavar="RUN", type=lambda x: Path(x).expanduser(), help=meaning)
        self.add_argument("--best", action="store_true", help="its best checkpoint, not its last")
        self.add_allow_import()

    def add_allow_import(self) -> None:
        meaning = "import this module where the run names it, which runs the module's code"
        self.add_argument(
            "--allow-import",
            metavar="MODULE",
            action=_AllowImport,
            default=argparse.SUPPRESS,
            help=meaning,
        )

    def add_threshold(self, purpose: str) -> None:
        meaning = f"least score {purpose} (default: that of the best F1)"
        self.add_argument("--threshold", metavar="SCORE", type=_score, help=meaning)

    def add_tile(self) -> None:
        """`tile` becomes a list of settings."""
        meaning = "cover each image with overlapping tiles of this side; none: whole images"
        self.add_argument(
            "--tile", metavar="SIDE", type=lambda x: [f"data.tile={x}"], default=[], help=meaning
        )

    def add_dataset(self) -> None:
        self.add_argument("data", metavar="PATH", help="a dataset's folder or annotation file")
        self.add_argument("--val", metavar="PATH", help="validation data, where PATH holds none")
        self.add_argument(
            "--label-map", metavar="FILE", help="the classes' names, if not near the labels"
        )

    @staticmethod
    def dataset(arguments: argparse.Namespace) -> DataConfig:
        if "" in (arguments.data, arguments.val, arguments.label_map):
            raise InputError("a path is empty. Is a shell variable unset?")
        given = parse_overrides(arguments.overrides)
        chosen = {key.removeprefix("data."): given[key] for key in READING_KEYS if key in given}
        chosen |= {"label_map": arguments.label_map} if arguments.label_map else {}
        return DataConfig(path=arguments.data, val=arguments.val, **chosen)

    def error(self, message: str) -> NoReturn:
        """Raises the error, since argparse would print it once for each rank."""
        raise InputError(f"{message}\nSee: {self.prog} --help")


def run_command(main: Callable[[], None]) -> None:
    """Exit with 0 when done, 2 when the user's input is wrong, and 1 otherwise."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A class name that a cluster's locale cannot show must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main()
        if lost := console.lost_output():
            raise RunError(f"the output could not be written: {lost.strerror}. Make room for it.")
    except (Exception, KeyboardInterrupt) as error:
        fail(error)
