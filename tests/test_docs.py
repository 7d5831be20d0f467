"""Keeps the manual in step with the code. `python -m tests.test_docs` prints the table of keys."""

import importlib
import re
import shlex
from pathlib import Path

import pytest

from hvd_detect.config.keys import FIELDS, OPEN_SECTIONS
from hvd_detect.config.loading import make_config, parse_overrides, shipped_names
from hvd_detect.config.values import describe

ROOT = Path(__file__).parent.parent
PAGES = "\n".join(
    page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
)


def table_of_keys():
    rows = ["| Key | Default | Takes | Meaning |", "|---|---|---|---|"]
    for key, field in FIELDS.items():
        default = list(field.default) if isinstance(field.default, tuple) else field.default
        takes, meaning = describe(field.type, field.metadata), field.metadata["meaning"]
        rows.append(f"| `{key}` | {str(default).lower()} | {takes} | {meaning} |")
    for key, field in OPEN_SECTIONS.items():
        kinds = {"optimizer": "a number", "data": "text", "model": "what its dataclass says"}
        takes = kinds[key.partition(".")[0]]
        rows.append(f"| `{key}.NAME` | | {takes} | {field.metadata['meaning']} |")
    return "\n".join(rows)


def test_the_manual_lists_every_key_and_every_shipped_config():
    assert table_of_keys() in PAGES
    assert [name for name in shipped_names() if f"`{name}`" not in PAGES] == []


@pytest.mark.parametrize(
    ("name", "line"), re.findall(r"python -m hvd_detect\.(\w+)([^`\n]*)", PAGES)
)
def test_a_command_in_the_manual_parses(name, line):
    command = importlib.import_module(f"hvd_detect.{name}")
    read = getattr(command, "read_arguments", command.parser().parse_intermixed_args)
    arguments = read(shlex.split(line))
    arguments = arguments if isinstance(arguments, dict) else vars(arguments)
    make_config(parse_overrides(arguments.get("overrides", [])))


if __name__ == "__main__":
    print(table_of_keys())
