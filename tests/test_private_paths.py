"""Nothing that is made to be handed on names the user's folders."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvd_detect import api
from hvd_detect.cli.opening import open_model
from hvd_detect.diagnostics.data_report import write_report
from hvd_detect.errors import InputError
from hvd_detect.evaluation.optional_outputs import NO_OPTIONAL_OUTPUTS
from hvd_detect.evaluation.scoring import Scoring, score_all
from hvd_detect.runs.checkpoints import describe
from hvd_detect.runs.stored_model import StoredModel
from hvd_detect.serving.metadata import without_private
from hvd_detect.system.private_paths import short_names, without_folders
from tests.data.formats import look
from tests.launching import ROOT, SMALL_GRAPH, TINY
from tests.released.first_steps import eagerly
from tests.sample_data import write_coco

SECRET = "client acme"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/ann/My Photos/a.jpg is a copy of /mnt/b/c.jpg.", "a.jpg is a copy of c.jpg."),
        (r"record 3 (C:\Users\Ann Lee\a.jpg)", "record 3 (a.jpg)"),
        (r"\\server\share\a.jpg", "a.jpg"),
        ("[~/a/x.json, ../../b/y.json]", "[x.json, y.json]"),
        ("gs://bucket/team/train.record,/x/val.record", "train.record,val.record"),
        ("cats/dogs, 1 / 2, see docs/formats.md", "cats/dogs, 1 / 2, see docs/formats.md"),
        ("timm/resnet18.a1_in1k", "timm/resnet18.a1_in1k"),
    ],
)
def test_a_path_keeps_its_last_part_and_other_text_stays(text, expected):
    assert without_folders(text) == expected


def test_a_datasets_own_folders_stay():
    assert without_folders("/home/ann/pets/train/a.xml", "/home/ann/pets") == "pets/train/a.xml"


@given(st.lists(st.lists(st.sampled_from("abc"), min_size=1, max_size=3), min_size=1))
def test_short_names_differ_and_leave_out_a_common_folder(paths):
    paths = list({"/home/ann/runs/" + "/".join(parts) for parts in paths})
    names = short_names(paths)
    assert len(set(names.values())) == len(paths)
    assert all(path.endswith(name) and "ann" not in name for path, name in names.items())


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    """A folder with data that has no validation split, and a run on it."""
    folder = tmp_path_factory.mktemp("private") / SECRET
    write_coco(folder / "data", [(48, 64)] * 20)
    settings = dict(each.split("=") for each in SMALL_GRAPH) | {"train.steps": 1}
    with eagerly():
        api.train(TINY, folder / "data", folder / "first", settings)
        tuning = settings | {"model.init_from": folder / "first"}
        api.train(TINY, folder / "data", folder / "run", tuning)
    return folder


def assert_is_public(folder, private):
    for file in (x for x in folder.rglob("*") if x.is_file()):
        for secret in (SECRET, str(private.parent), str(ROOT)):
            assert secret.encode() not in file.read_bytes(), file


def test_the_state_that_goes_with_an_export_holds_no_path_or_name(private):
    state = StoredModel.of(private / "run").state
    assert SECRET in json.dumps(describe(state)) and state.held_out != ((),)
    public = describe(without_private(state))
    assert SECRET not in json.dumps(public) and public["held_out"] == ()


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("format", "name"), [("saved_model", "served"), ("onnx", "m.onnx"), ("litert", "m.tflite")]
)
def test_an_export_holds_no_path_and_asks_for_data(format, name, private, tmp_path):
    exported = api.export(private / "run", format, tmp_path / name)
    assert_is_public(tmp_path, private)
    (description,) = tmp_path.rglob("*state.json")
    assert json.loads(description.read_text())["held_out"] == []
    with pytest.raises(InputError, match="with --data"):
        api.evaluate(exported)
    assert "bbox/AP" in api.evaluate(exported, private / "data")


def test_both_reports_hold_no_path(private, world, tmp_path):
    runs, page = [private / "first", private / "run"], tmp_path / "errors.html"
    with eagerly():
        list(
            score_all(Scoring(runs, None, False, {}, NO_OPTIONAL_OUTPUTS, page), open_model, world)
        )
    faulty = shutil.copytree(private / "data", private / "faulty")
    (faulty / "3.png").unlink()
    write_report(look(faulty), tmp_path / "data.html")
    assert_is_public(tmp_path, private)
    assert "first against run" in page.read_text()
    assert "faulty/3.png" in (tmp_path / "data.html").read_text()
