"""Parses users' YAML into nodes. All values stay text, and an alias is never expanded."""

import yaml

from hvd_detect.errors import InputError
from hvd_detect.system.limits import MOST_NESTING


def compose(content: bytes | str, source: str) -> yaml.Node | None:
    try:
        depth = 0
        for event in yaml.parse(content, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MOST_NESTING:
                raise InputError(f"{source} is nested beyond the limit of {MOST_NESTING} levels.")
        return yaml.compose(content, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(
            f"{source}, line {line}: not valid YAML: {error.problem}. Write `key: value`, indented "
            "with spaces, and put a Windows path in single quotes."
        ) from error
    except yaml.reader.ReaderError as error:
        raise InputError(f"{source}, byte {error.position}: save the file as UTF-8.") from error
