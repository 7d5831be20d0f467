"""Removes the names of the user's folders from output that may be shared, such as a report."""

import re
from collections.abc import Sequence
from pathlib import Path

# The text's start, or the place after a space, a quote, an opening bracket, a comma or a "=".
_WORD_START = r"""(?<![^\s"'(\[,=])"""
# A root, a home folder, a parent folder, a Windows drive or a URL's scheme.
_PATH_START = _WORD_START + r"(?:[/\\]+|~\w*/|\.\./|[A-Za-z]:[/\\]+|\w+://)"
# A folder's name may hold spaces, so it runs to the next slash, unless another path starts first.
_NO_NEW_PATH = rf"(?!{_PATH_START})"
_FOLDER_NAME = rf"(?!\s)(?:{_NO_NEW_PATH}[^/\\\n])+"
_FOLDER = rf"{_FOLDER_NAME}{_NO_NEW_PATH}[/\\]+"
_FOLDERS_OF_PATH = re.compile(rf"{_PATH_START}(?:{_FOLDER})*(?=\S)")


def without_folders(text: str, keeping: str | None = None) -> str:
    """Cuts each path in the text to its last part, if it leads out of the working folder.

    Paths within `keeping` start with that folder's name instead, so that a reader can find them.
    """
    if keeping:
        given = Path(keeping).expanduser()
        for folder in (given.resolve(), given.absolute(), given):
            if folder.parent.name:
                text = re.sub(_WORD_START + re.escape(f"{folder.parent}/"), "", text)
    return _FOLDERS_OF_PATH.sub("", text)


def short_names(paths: Sequence[str]) -> dict[str, str]:
    """Maps each path to the fewest of its last parts that tell it from the other paths."""

    def ending(path: str, parts: int) -> str:
        _root, *names = Path(path).absolute().parts
        return "/".join(names[-parts:])

    def shortest(path: str) -> str:
        others = [other for other in paths if other != path]
        for parts in range(1, len(Path(path).absolute().parts)):
            if all(ending(other, parts) != ending(path, parts) for other in others):
                return ending(path, parts)
        return path

    return {path: shortest(path) for path in paths}
