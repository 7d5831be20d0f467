"""An output is whole or absent, whatever happens while it is written."""

import errno
import os
import signal
from pathlib import Path

import pytest

from hvd_detect.errors import StoppedError
from hvd_detect.system.output_files import drafting, drafting_at, write_durably


def drafting_at_fixed_path(target):
    return drafting_at(target.with_name(".partial"), target)


both_ways = pytest.mark.parametrize("drafted", [drafting, drafting_at_fixed_path])


def on_fsync(monkeypatch, action):
    """Has each fsync call `action` with its path."""
    monkeypatch.setattr(
        os, "fsync", lambda number: action(Path(f"/proc/self/fd/{number}").resolve())
    )


@both_ways
def test_a_folder_gets_its_name_only_once_all_of_it_is_on_the_disk(drafted, tmp_path, monkeypatch):
    target = tmp_path / "output"
    synced = []
    on_fsync(monkeypatch, lambda path: synced.append((path, target.exists())))
    with drafted(target) as draft:
        (draft / "inner").mkdir(parents=True)
        (draft / "inner" / "file").write_text("new")
        (draft / "link").symlink_to("missing")
    before_renaming = [(path, False) for path in (draft / "inner" / "file", draft / "inner", draft)]
    assert synced == [*before_renaming, (tmp_path, True)]
    assert list(tmp_path.iterdir()) == [target]
    assert (target / "inner" / "file").read_text() == "new"


@both_ways
def test_a_failure_keeps_the_old_file_and_leaves_no_draft(drafted, tmp_path):
    target = tmp_path / "output"
    target.write_text("old")
    with pytest.raises(ZeroDivisionError), drafted(target) as draft:
        draft.write_text("new")
        raise ZeroDivisionError
    assert list(tmp_path.iterdir()) == [target]
    assert target.read_text() == "old"


def test_a_full_disk_that_shows_only_at_the_sync_keeps_the_old_file(tmp_path, monkeypatch):
    def refuse(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    target = tmp_path / "output"
    target.write_text("old")
    on_fsync(monkeypatch, refuse)
    with pytest.raises(OSError, match="No space"):
        write_durably(target, b"new")
    assert list(tmp_path.iterdir()) == [target]
    assert target.read_text() == "old"


def test_storage_that_cannot_sync_a_folder_is_no_obstacle(tmp_path, monkeypatch):
    def refuse_folders(path):
        if path.is_dir():
            raise OSError(errno.EINVAL, "Invalid argument")

    on_fsync(monkeypatch, refuse_folders)
    write_durably(tmp_path / "output", b"new")
    assert (tmp_path / "output").read_text() == "new"


def test_the_next_write_clears_away_what_a_kill_has_left(tmp_path):
    (tmp_path / ".partial").mkdir()
    (tmp_path / ".partial" / "stale").touch()
    (tmp_path / ".file.partial").write_text("stale")
    with drafting_at_fixed_path(tmp_path / "folder") as draft:
        draft.mkdir()
    write_durably(tmp_path / "file", b"new")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "folder"]


def test_a_stop_signal_removes_a_commands_draft(tmp_path):
    earlier = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with pytest.raises(StoppedError, match="SIGHUP"), drafting(tmp_path / "output") as draft:
            draft.write_text("half")
            signal.raise_signal(signal.SIGHUP)
        assert signal.getsignal(signal.SIGHUP) == signal.SIG_DFL
    finally:
        signal.signal(signal.SIGHUP, earlier)
    assert list(tmp_path.iterdir()) == []
