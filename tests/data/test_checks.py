"""check_data, and the faults that only the whole set shows."""

import csv
import json

import pytest

from hvd_detect.config.schema import DataConfig
from hvd_detect.data.dataset import load_dataset
from hvd_detect.data.loading.unreadable import Unreadable
from hvd_detect.diagnostics.data_report import write_report
from hvd_detect.errors import InputError
from hvd_detect.system.limits import MOST_BOXES
from tests.data import formats
from tests.data.formats import OBJECTS, SIZE, assert_clean, look, replace_in
from tests.launching import PYTHON, run
from tests.sample_data import SHARED, needs_shared, write_voc

CHECK_DATA = [PYTHON, "-m", "hvd_detect.check_data"]


def counts(found):
    return [found.counts()["train"][key] for key in ("images", "boxes")]


@needs_shared
def test_each_awkward_set_gives_its_expected_result():
    with (SHARED / "awkward" / "expected.tsv").open() as file:
        cases = list(csv.DictReader(file, delimiter="\t"))
    assert len(cases) >= 16
    for case in cases:
        path = SHARED / "awkward" / case["case"]
        if case["result"] == "load":
            found = look(path)
            assert found.errors == [] and counts(found) == [int(case["images"]), int(case["boxes"])]
        else:
            assert case["error_names"] in str(look(path).errors[0]).replace(str(path), "")
            with pytest.raises(InputError, match=case["error_names"]):
                load_dataset(DataConfig(path=str(path)), "boxes")


def test_stale_names_windows_paths_and_zero_sizes_are_seen_through(tmp_path):
    replace_in(formats.voc(tmp_path), "a.png", "IMG_001.jpg")
    replace_in(tmp_path / "b.xml", "b.png", r"C:\Users\me\b.jpg")
    replace_in(tmp_path / "b.xml", "<width>160", "<width>0")
    replace_in(tmp_path / "c.xml", "<xmin>100", "<xmin>100.0")
    (tmp_path / "c.jpg").rename(tmp_path / "C.JPG")
    assert assert_clean(tmp_path).problems == []


def test_a_yolo_image_without_labels_is_background(tmp_path):
    labels = formats.yolo(tmp_path).parent
    (labels / "c.txt").rename(labels / "gone.txt")
    formats.written(labels / "classes.txt", "cat\ndog\n")
    found = look(tmp_path)
    assert counts(found) == [3, 3]
    assert [(x.severity, x.file) for x in found.problems] == [("warning", str(labels / "gone.txt"))]


def test_a_records_text_decides_over_its_number(tmp_path):
    formats.record(tmp_path, lambda image, _: {"object/class/label": [1] * len(OBJECTS[image])})
    assert [x.place for x in assert_clean(tmp_path).problems] == [
        "record 1 (a.jpg)",
        "record 2 (b.jpg)",
    ]


def test_each_mended_box_is_listed_with_its_place(tmp_path):
    formats.voc(tmp_path)
    boxes = [[70, 60, 10, 20], [90, 50, 163, 110], [5, 5, 5, 9], [200, 0, 210, 9]]
    write_voc(tmp_path / "a.xml", SIZE, [("cat", box) for box in boxes])
    found = look(tmp_path)
    assert counts(found) == [3, 4]
    assert [(x.place, x.message.split()[1:3]) for x in found.problems] == [
        ("object 1", ["with", "swapped"]),
        ("object 2", ["clipped", "to"]),
        ("object 3", ["with", "no"]),
        ("object 4", ["outside", "the"]),
    ]


@pytest.mark.parametrize(
    ("box", "count", "message"),
    [
        ("0.1,0.2,0.5,0.6", 3, "fractions, where pixels belong"),
        ("100,100,300,400", 9, "reach far outside their image"),
        ("1,2,30,40", MOST_BOXES, "more than the limit of 50,000 boxes"),
    ],
)
def test_boxes_that_are_wrong_as_a_whole_stop_the_run(box, count, message, tmp_path):
    path = formats.csv(tmp_path)
    formats.written(path, path.read_text() + f"a.jpg,160,120,cat,{box}\n" * count)
    with pytest.raises(InputError, match=message):
        load_dataset(DataConfig(path=str(tmp_path)), "boxes")


def test_faults_between_splits_are_pointed_out(tmp_path):
    formats.csv(tmp_path / "train")
    replace_in(formats.csv(tmp_path / "val"), "dog", "Dogs")
    found = look(tmp_path)
    messages = "\n".join(map(str, found.problems))
    assert found.errors == [] and found.counts()["val"]["boxes"] == 2
    assert '"dog" and "Dogs" look like one' in messages
    assert 'val/labels.csv: has no box of "dog"' in messages
    assert f"val/b.jpg: is also in the training data, as {tmp_path}/train/b.jpg" in messages


def test_the_command_lists_every_error_and_gives_status_two(tmp_path):
    replace_in(formats.voc(tmp_path), "<xmin>10", "<xmin>ten")
    (tmp_path / "b.jpg").write_text("<html>")
    printed = run([*CHECK_DATA, tmp_path, "--json"], status=2)
    result = json.loads(printed.splitlines()[0])
    assert (result["format"], result["classes"]) == ("voc", ["cat", "dog"])
    assert [(x["severity"], x["file"]) for x in result["problems"]] == [
        ("error", str(tmp_path / name)) for name in ("a.xml", "b.jpg")
    ]
    assert "a.xml, object 1: <bndbox/xmin> must be" in printed and "Traceback" not in printed
    with pytest.raises(InputError, match=r"1 more error follows; see: .*check_data"):
        load_dataset(DataConfig(path=str(tmp_path)), "boxes")


def test_a_class_name_stays_text_in_the_report(tmp_path):
    replace_in(formats.csv(tmp_path), "dog", "<img src=x onerror=alert(1)>")
    write_report(look(tmp_path), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "&lt;img src=x" in page and page.count("<img") == page.count("data:image/jpeg") == 3


@pytest.mark.lengthy
def test_the_report_shows_what_a_config_makes_of_the_pictures(tmp_path):
    options = "--config", "auto_small", "data.augment.copy_paste=1", "data.size=96"
    printed = run([*CHECK_DATA, "shapes", "--report", tmp_path / "report.html", *options])
    assert "model.type=mask_gfl: the objects have masks" in printed
    page = (tmp_path / "report.html").read_text()
    shown = page.partition("As the model gets them")[2].partition("<h2>")[0]
    assert shown.count("data:image/jpeg") == 12 == shown.count(" px</figcaption>")


def test_only_recent_failures_count_and_each_image_once():
    unreadable = Unreadable(window=100, most_fraction=0.02)
    assert unreadable.add(["a", "a"], 10) == ["a"] and unreadable.add(["a", "b"], 20) == ["b"]
    unreadable.stop_if_too_many()
    unreadable.add(["c"], 120)
    unreadable.stop_if_too_many()
    unreadable.add(["d", "e"], 130)
    with pytest.raises(InputError, match="3 of the last 100 images"):
        unreadable.stop_if_too_many()


def test_a_resumed_run_puts_up_with_what_a_running_one_does(tmp_path):
    config = DataConfig(path=str(formats.coco(tmp_path)))
    (tmp_path / "a.jpg").unlink()
    assert len(load_dataset(config, "boxes", resuming=True).train.examples) == 3
    with pytest.raises(InputError, match="is missing"):
        load_dataset(config, "boxes")
    (tmp_path / "b.jpg").unlink()
    with pytest.raises(InputError, match="is missing"):
        load_dataset(config, "boxes", resuming=True)
