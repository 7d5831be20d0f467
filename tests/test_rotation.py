"""Which of the slowest tests CI runs."""

import subprocess
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from tests import rotation
from tests.durations import key_of, recorded
from tests.launching import ROOT
from tests.rotation import ALWAYS, COVERS, changed_paths, dealt, urgency, waiting_tests

SECONDS = recorded()
LENGTHY_FILES = [key.removesuffix(" (lengthy)") for key in SECONDS if key.endswith("(lengthy)")]
EVERY_PATH = {*LENGTHY_FILES, *(path for code in COVERS.values() for path in code)}
RUNS = range(30)


def collected(node_id, *keywords):
    return SimpleNamespace(nodeid=node_id, keywords=keywords)


TESTS = [
    collected("tests/config/test_loading.py::test_quick"),
    *(collected(node_id, "lengthy") for node_id in ALWAYS),
    *(collected(f"{file}::test_slow", "lengthy") for file in LENGTHY_FILES),
    *(collected(f"tests/gpu/test_families.py::test_family[{n}]", "gpu") for n in range(7)),
    *(collected(f"tests/cluster/test_faults.py::test_fault[{n}]", "lengthy") for n in range(25)),
]


def running(changed, run):
    waiting = waiting_tests(TESTS, changed, run)
    return {test.nodeid for test in TESTS if test not in waiting}


@given(st.dictionaries(st.text(), st.integers(1, 600), min_size=1), st.integers(1, 5))
def test_each_file_has_one_turn_and_the_turns_are_about_as_long(seconds, turns):
    turn_of = dealt(seconds, turns)
    totals = [sum(seconds[x] for x in seconds if turn_of[x] == n) for n in range(turns)]
    assert sum(totals) == sum(seconds.values())
    assert max(totals) - min(totals) <= max(seconds.values())
    assert dealt(dict(reversed(seconds.items())), turns) == turn_of


def test_the_tests_and_the_code_that_the_tables_name_exist():
    for node_id in ALWAYS:
        file, _, function = node_id.partition("::")
        source = (ROOT / file).read_text()
        if function:
            assert f"def {function}(" in source
    assert [path for path in [*COVERS, *EVERY_PATH] if not (ROOT / path).exists()] == []


def test_some_tests_run_every_time_and_all_get_a_turn_whatever_has_changed():
    for changed in (set(), {"hvd_detect/models/model.py"}, EVERY_PATH):
        runs = [running(changed, run) for run in RUNS]
        assert set.intersection(*runs) >= {*ALWAYS, TESTS[0].nodeid}
        assert set.union(*runs) == {test.nodeid for test in TESTS}


def test_a_change_to_every_path_stays_within_the_budgets():
    for run in RUNS:
        chosen = [x for x in running(EVERY_PATH, run) if not x.startswith(ALWAYS)]
        seconds = sum(SECONDS[key_of(x, ["lengthy"])] for x in chosen if x.endswith("test_slow"))
        assert 0.9 * rotation.LENGTHY_SECONDS < seconds <= rotation.LENGTHY_SECONDS
        assert sum("test_family" in x for x in chosen) == rotation.FAMILIES_ON_THE_STAND_IN
        assert sum("test_fault" in x for x in chosen) == rotation.CLUSTER_TESTS


def test_a_change_brings_its_tests_forward_in_any_turn():
    examples = "tests/extending/test_examples.py::test_slow"
    assert not all(examples in running(set(), run) for run in RUNS)
    assert all(examples in running({"examples/own_model.py"}, run) for run in RUNS)


def test_a_changed_test_is_more_urgent_than_one_whose_code_or_helpers_changed():
    file = "tests/serving/test_exporting.py"
    assert urgency(file, {file}) == 2
    assert urgency(file, {"hvd_detect/serving/formats/onnx.py"}) == 1
    assert urgency(file, {"tests/serving/conftest.py"}) == 1
    assert urgency(file, {"tests/serving/test_predicting.py", "docs/speed.md"}) == 0


def test_without_a_base_the_last_hours_of_commits_count_as_changed(tmp_path, monkeypatch):
    def git(*arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        subprocess.run(["git", *identity, *arguments], cwd=tmp_path, check=True)

    git("init", "--quiet")
    for file, day_and_hour in {"old": "01T09", "morning": "02T09", "evening": "02T18"}.items():
        (tmp_path / file).write_text(file)
        monkeypatch.setenv("GIT_COMMITTER_DATE", f"2020-01-{day_and_hour}:00:00Z")
        git("add", file)
        git("commit", "--quiet", "--no-gpg-sign", "--message", file)
    assert changed_paths(tmp_path) == {"morning", "evening"}
    assert changed_paths(tmp_path, base="HEAD~1") == {"evening"}
