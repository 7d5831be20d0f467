"""Takes the user's folders out of what is made to be handed on, such as a report."""

import re
from collections.abc import Sequence
from pathlib import Path

_WORD_START = r"""(?<![^\s"'(\[,=])"""
_PATH_START = _WORD_START + r"(?:[/\\]+|~\w*/|\.\./|[A-Za-z]:[/\\]+|\w+://)"
# A folder's name may hold spaces, so only the start of another path shows that it is none.
_FOLDER = rf"(?!\s)(?:(?!{_PATH_START})[^/\\\n])+(?!{_PATH_START})[/\\]+"
_FOLDERS_OF_PATH = re.compile(rf"{_PATH_START}(?:{_FOLDER})*(?=\S)")


def without_folders(text: str, keeping: str | None = None) -> str:
    """The text, in which each path that leads out of the working folder is cut to its last part.

    Paths within `keeping` start with that folder's name instead, so that a reader can find them.
    """
    if keeping:
        given = Path(keeping).expanduser()
        for folder in (given.resolve(), given.absolute(), given):
            if folder.parent.name:
                text = re.sub(_WORD_START + re.escape(f"{folder.parent}/"), "", text)
    return _FOLDERS_OF_PATH.sub("", text)


def short_names(paths: Sequence[str]) -> dict[str, str]:
    """For each path, the fewest of its last parts that tell it from the others."""

    def ending(path: str, parts: int) -> str:
        return "/".join(Path(path).absolute().parts[1:][-parts:])

    def shortest(path: str) -> str:
        others = [other for other in paths if other != path]
        for parts in range(1, len(Path(path).absolute().parts)):
            if all(ending(other, parts) != ending(path, parts) for other in others):
                return ending(path, parts)
        return path

    return {path: shortest(path) for path in paths}
