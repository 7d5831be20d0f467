"""Keeps the manual in step with the code. `python -m tests.test_docs` rewrites its key tables."""

import importlib
import re
import shlex
from pathlib import Path

import pytest

from hvd_detect.config.keys import FIELDS, OPEN_SECTIONS
from hvd_detect.config.loading import make_config, parse_overrides, shipped_names
from hvd_detect.config.values import describe
from hvd_detect.models.registry import SPECS

ROOT = Path(__file__).parent.parent
PAGES = "\n".join(
    page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
)


GENERATED = "<!-- `python -m tests.test_docs` writes the rest of this page. -->\n"
KEYS = """
| `model.type` | Its sections under `model` |
|---|---|
{sections}

## Every key

| Key | Default | Takes | Meaning |
|---|---|---|---|
{ours}

## Keys that imitate the Object Detection API

A translated pipeline config sets these, so that a job learns as it did, and its checkpoints fit.
A new project can leave them alone.

| Key | Default | Takes | Meaning |
|---|---|---|---|
{imitations}
"""
OPEN_SECTIONS_TAKE = {"optimizer": "a number", "data": "text", "model": "what its dataclass says"}


def table_of_keys():
    ours = []
    imitations = []
    for key, field in FIELDS.items():
        default = list(field.default) if isinstance(field.default, tuple) else field.default
        takes = describe(field.type, field.metadata)
        rows = imitations if field.metadata["od_api"] else ours
        rows.append(f"| `{key}` | {str(default).lower()} | {takes} | {field.metadata['meaning']} |")
    for key, field in OPEN_SECTIONS.items():
        takes = OPEN_SECTIONS_TAKE[key.partition(".")[0]]
        ours.append(f"| `{key}.NAME` | | {takes} | {field.metadata['meaning']} |")
    sections = [f"| `{name}` | `{'`, `'.join(spec.sections)}` |" for name, spec in SPECS.items()]
    return KEYS.format(
        sections="\n".join(sections), ours="\n".join(ours), imitations="\n".join(imitations)
    )


def test_the_files_that_the_architecture_names_exist():
    text = (ROOT / "docs" / "architecture.md").read_text()
    files = [path.as_posix() for top in ("hvd_detect", "tests") for path in (ROOT / top).rglob("*")]
    named = set(re.findall(r"`([\w/]+\.py)`", text))
    assert len(named) > 30
    assert [name for name in named if not any(x.endswith(f"/{name}") for x in files)] == []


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
    page = ROOT / "docs" / "config.md"
    by_hand = page.read_text().partition(GENERATED)[0]
    page.write_text(by_hand + GENERATED + table_of_keys())
