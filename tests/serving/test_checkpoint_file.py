"""The one file that `export --format checkpoint` writes works wherever a run does."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

from hvd_detect import api
from hvd_detect.cli.opening import open_model
from hvd_detect.config.keys import updated
from hvd_detect.data.checks.fingerprints import fingerprinted
from hvd_detect.data.data_state import now_trained_on
from hvd_detect.data.formats.layouts import scored_source
from hvd_detect.errors import InputError
from hvd_detect.models.model import build_model
from hvd_detect.runs.checkpoints import write_checkpoint_file
from hvd_detect.runs.stored_model import StoredModel
from hvd_detect.serving.exported import Exported
from hvd_detect.serving.exporting import export
from hvd_detect.weights.loading import load_first_weights
from tests.launching import records, tiny_config


@pytest.fixture(scope="module")
def handed_over(finished, tmp_path_factory):
    return api.export(finished, "checkpoint", tmp_path_factory.mktemp("one") / "m.safetensors")


def test_it_holds_the_model_and_no_path(handed_over, finished, dataset):
    assert list(handed_over.parent.iterdir()) == [handed_over]
    run, opened = StoredModel.of(finished), open_model(handed_over)
    np.testing.assert_equal(load_file(handed_over), dict(run.read_weights()))
    assert opened.state.classes == ("cat", "dog") and opened.checkpoint is None
    assert opened.threshold == run.threshold == records(finished, "val")[-1]["threshold"]
    assert opened.state.config.model == run.state.config.model
    assert opened.state.trained_on == run.state.trained_on != "" and not opened.state.held_out
    assert str(dataset.parent).encode() not in handed_over.read_bytes()


def test_a_new_model_starts_from_it(handed_over):
    stored = StoredModel.of(handed_over)
    model = build_model(replace(stored.state.config.model, init_from=str(handed_over)), 2, seed=5)
    load_first_weights(model, ("cat", "dog"), (1, 2))
    np.testing.assert_equal(
        {name: variable.numpy() for name, variable in model.variables.items()},
        load_file(handed_over),
    )
    other = build_model(tiny_config(f"model.init_from={handed_over}").model, 2)
    with pytest.raises(InputError, match="Leave out --config"):
        load_first_weights(other, ("cat", "dog"), (1, 2))


def test_it_is_exported_again_with_other_settings(handed_over, tmp_path):
    settings = {"model.detections.limit": 3}
    again = open_model(api.export(handed_over, "checkpoint", tmp_path / "a.safetensors", settings))
    assert again.state.config.model.detections.limit == 3
    assert again.threshold == open_model(handed_over).threshold


@pytest.mark.parametrize("damage", ["cut short", "header cut short", "a changed bit"])
def test_a_damaged_file_is_named_as_such(damage, handed_over, tmp_path):
    content = handed_over.read_bytes()
    changed = content[:-1] + bytes([content[-1] ^ 1])
    damaged = {"cut short": content[:-9], "header cut short": content[:300]}.get(damage, changed)
    (tmp_path / "m.safetensors").write_bytes(damaged)
    with pytest.raises(InputError, match=r"m\.safetensors is damaged.*Copy it again"):
        open_model(tmp_path / "m.safetensors").load_predictor()


def test_it_grants_no_import(handed_over, tmp_path, monkeypatch):
    (tmp_path / "strangers_net.py").write_text("open('TOUCHED', 'w').close()\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    state = StoredModel.of(handed_over).state
    own = {"model.backbone": "strangers_net:build"}
    config = updated(state.config, own | {"model.backbone_width": 64})
    state = replace(state, config=config, config_file={"base": None, "own": own})
    write_checkpoint_file(tmp_path / "m.safetensors", state, {}, None)
    with pytest.raises(InputError, match="--allow-import strangers_net"):
        api.load(tmp_path / "m.safetensors")
    assert not (tmp_path / "TOUCHED").exists()


def test_the_paths_of_a_users_config_file_stay_at_home(finished, tmp_path):
    own = {"data.path": "secret/data", "model.options.table": "/secret/a.csv", "data.size": "64"}
    run = StoredModel.of(finished)
    run = replace(run, state=replace(run.state, config_file={"base": "demo", "own": own}))
    export(run, Exported("checkpoint", tmp_path / "m.safetensors"), None)
    stored = StoredModel.of(tmp_path / "m.safetensors").state.config_file
    assert "secret" not in json.dumps(stored) and stored["own"]["data.size"] == "64"


def test_what_it_cannot_be_is_refused(finished, handed_over, tmp_path):
    for run, name, options, message in [
        (finished, "m.pt", {}, "must end in .safetensors"),
        (finished, "m.safetensors", {"int8": True}, "--int8 goes with"),
        (finished, handed_over, {}, "left untouched"),
        (handed_over, "m.safetensors", {"best": True}, "Leave out --best"),
    ]:
        with pytest.raises(InputError, match=message):
            api.export(run, "checkpoint", tmp_path / name, **options)


@pytest.mark.lengthy
def test_it_scores_as_its_run_and_asks_for_data(handed_over, finished, dataset):
    content = handed_over.read_bytes()
    scores = api.evaluate(handed_over, dataset / "val")
    assert scores["bbox/AP"] == pytest.approx(records(finished, "val")[-1]["bbox/AP"], abs=1e-4)
    assert handed_over.read_bytes() == content and len(list(handed_over.parent.iterdir())) == 1
    with pytest.raises(InputError, match="with --data"):
        api.evaluate(handed_over)


@pytest.mark.lengthy
def test_after_its_run_a_file_is_scored_on_the_same_images(handed_over, finished):
    of_run, of_file = api.evaluate([finished, handed_over])
    assert of_file["val_checksum"] == of_run["val_checksum"] and "comparison" in of_file
    assert of_file["bbox/AP"] == of_run["bbox/AP"] > 0
    assert len(api.evaluate([finished, handed_over], best=True)) == 2


@pytest.mark.lengthy
def test_a_file_brings_its_own_past_to_the_data_of_a_run(handed_over, finished, dataset, tmp_path):
    stored = StoredModel.of(handed_over)

    def evaluate_with(**changes):
        path = tmp_path / "other.safetensors"
        write_checkpoint_file(path, replace(stored.state, **changes), stored.read_weights(), 0.5)
        return api.evaluate([finished, path])

    val = fingerprinted(scored_source(str(dataset)).read())
    of_run, of_file = evaluate_with(trained_on=now_trained_on("", val, None))
    assert of_run.get("twins", 0) < of_file["twins"] == len(val.examples)
    with pytest.raises(InputError, match="has other classes or outputs than"):
        evaluate_with(classes=("dog", "cat"))
