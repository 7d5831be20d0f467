"""A pytest plugin: with --rotation N, the slowest tests take turns, which keeps CI short."""

import pytest

from tests.durations import key_of, recorded

TURNS = 3
# A lengthy cluster test takes minutes and the whole machine, so those have more turns.
CLUSTER_TESTS_IN_A_TURN = 2


def pytest_addoption(parser):
    meaning = "of the slowest tests, run only those whose turn it is; N counts the runs"
    parser.addoption("--rotation", metavar="N", type=int, help=meaning)


def dealt(seconds, turns):
    """Each name's turn, so that the turns take about as long as each other."""
    totals, turn_of = [0] * turns, {}
    for name in sorted(seconds, key=lambda x: (-seconds[x], x)):
        turn_of[name] = totals.index(min(totals))
        totals[turn_of[name]] += seconds[name]
    return turn_of


def _waiting(items, run):
    lengthy = sorted((x for x in items if "lengthy" in x.keywords), key=lambda x: x.nodeid)
    cluster = [x for x in lengthy if x.path.parent.name == "cluster"]
    first = run * CLUSTER_TESTS_IN_A_TURN
    waiting = [
        item
        for number, item in enumerate(cluster)
        if (number - first) % len(cluster) >= CLUSTER_TESTS_IN_A_TURN
    ]
    # A file's tests share their launches, so they stay together.
    files = {x: key_of(x.nodeid, x.keywords) for x in lengthy if x not in cluster}
    seconds = recorded()
    turn_of = dealt({file: seconds.get(file, 1) for file in files.values()}, TURNS)
    waiting += [item for item, file in files.items() if turn_of[file] != run % TURNS]
    families = [x for x in items if "gpu" in x.keywords and x.path.name == "test_families.py"]
    return waiting + [item for number, item in enumerate(families) if (number - run) % TURNS]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if (run := config.getoption("--rotation")) is not None:
        config.hook.pytest_deselected(items=(waiting := _waiting(items, run)))
        items[:] = [item for item in items if item not in waiting]
