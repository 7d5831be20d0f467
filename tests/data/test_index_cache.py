import os
import shutil
import time

from hvd_detect.data.formats import index_cache
from hvd_detect.data.formats.index_cache import cached
from hvd_detect.data.formats.records import RecordSet, read_records
from tests.data import formats
from tests.sample_data import write_class_folders


def test_an_index_is_kept_only_while_its_files_are_as_they_were_read(tmp_path):
    label_map, readings = formats.record(tmp_path), []

    def read():
        records = RecordSet("set", [str(tmp_path / "train.record")], str(label_map))
        readings.append(read_records(records))
        if len(readings) == 1:
            os.utime(label_map, ns=(time.time_ns(),) * 2)
        return readings[-1]

    def count_after_one_more():
        assert len(cached(read, str(tmp_path)).examples) == 3
        return len(readings)

    assert [count_after_one_more() for _ in range(3)] == [1, 2, 2]
    label_map.write_text(label_map.read_text() + "\n")
    assert count_after_one_more() == 3


def test_an_index_misses_no_change_and_no_damage_to_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(index_cache, "_WORTH_KEEPING", 1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_class_folders(classes := tmp_path / "classes", 4)
    (classes / "fox").mkdir()
    assert formats.look(classes).classes == ("cat", "dog")
    shutil.copy(classes / "cat" / "0.png", classes / "fox")
    assert formats.look(classes).classes == ("cat", "dog", "fox")

    before = (table := formats.csv(tmp_path / "table")).stat()
    assert formats.look(table).classes == ("cat", "dog")
    time.sleep(0.02)  # the file system's clock may tick no faster
    formats.replace_in(table, "dog", "fox")
    os.utime(table, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert formats.look(table).classes == ("cat", "fox")

    indexes = list((tmp_path / "cache").glob("*/indexes/*"))
    assert len(indexes) == 2
    for index in indexes:
        index.write_bytes(index.read_bytes().replace(b"fox", b"box"))
    assert formats.look(table).classes == ("cat", "fox")
