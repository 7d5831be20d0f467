import os
import time

from hvd_detect.data.formats.index_cache import cached
from hvd_detect.data.formats.records import read_records
from tests.data import formats


def test_an_index_is_kept_only_while_its_files_are_as_they_were_read(tmp_path):
    label_map, readings = formats.record(tmp_path), []

    def read():
        readings.append(read_records("set", [str(tmp_path / "train.record")], str(label_map)))
        if len(readings) == 1:
            os.utime(label_map, ns=(time.time_ns(),) * 2)
        return readings[-1]

    def count_after_one_more():
        assert len(cached(read, str(tmp_path)).examples) == 3
        return len(readings)

    assert [count_after_one_more() for _ in range(3)] == [1, 2, 2]
    label_map.write_text(label_map.read_text() + "\n")
    assert count_after_one_more() == 3
