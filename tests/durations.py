"""A pytest plugin: the slowest files start first, so that the workers end together.

With --record-durations it writes what each file took into durations.json.
"""

import json
from collections import Counter
from pathlib import Path

import pytest

DURATIONS = Path(__file__).with_name("durations.json")
_taken = Counter()


def pytest_addoption(parser):
    parser.addoption("--record-durations", action="store_true", help="update durations.json")


def recorded():
    return json.loads(DURATIONS.read_text())


def key_of(node_id, keywords):
    return node_id.partition("::")[0] + (" (lengthy)" if "lengthy" in keywords else "")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    seconds = recorded()
    items.sort(key=lambda item: -seconds.get(key_of(item.nodeid, item.keywords), 0))


def pytest_runtest_logreport(report):
    _taken[key_of(report.nodeid, report.keywords)] += report.duration


def pytest_sessionfinish(session):
    if session.config.getoption("--record-durations") and not hasattr(
        session.config, "workerinput"
    ):
        seconds = recorded() | {key: round(x) for key, x in _taken.items()}
        slow = {key: value for key, value in sorted(seconds.items()) if value >= 5}
        DURATIONS.write_text(json.dumps(slow, indent=1) + "\n")
