"""A resumed run is its stored settings, plus what the user overrides now. Nothing here trains."""

import json
import shlex
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hvd_detect.cli.entry import fit_to_ranks, request_for
from hvd_detect.config import loading
from hvd_detect.config.keys import FIELDS, flatten
from hvd_detect.config.schema import DataConfig
from hvd_detect.data.conversion import convert
from hvd_detect.errors import InputError
from hvd_detect.od_api import pipeline
from hvd_detect.runs.checkpoints import Progress
from hvd_detect.runs.folder import RunFolder, save_checkpoint
from hvd_detect.train import read_arguments
from hvd_detect.training.planning.plan import make_plan
from tests.data.test_classes import write_slim
from tests.launching import TINY
from tests.od_api.pipelines import pipeline_text, saved
from tests.sample_data import write_class_folders, write_coco

# `auto` needs published weights.
CONFIGS = [name for name in loading.shipped_names() if name != "auto"]


@pytest.fixture(scope="module")
def plan(world):
    def plan(*words):
        request = request_for(**read_arguments([str(word) for word in words]))
        return make_plan(fit_to_ranks(request, world), world.placements)

    return plan


@pytest.fixture(scope="module")
def small_sets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small_sets")
    write_coco(folder / "boxes", [(48, 64)] * 12, keypoints=True)
    write_class_folders(folder / "classes", 12)
    return folder


def store(plan, step=None):
    """Leaves what a job with that plan would, but for the tensors."""
    step = step or plan.start.step + 1
    RunFolder(plan.output, plan.config, step)
    state = plan.state_at(Progress(step, step * plan.global_batch))
    save_checkpoint(plan.output, state, {"weight": np.zeros(1)}, {})
    return plan


@cache
def some_values(key):
    """Values that the key takes."""
    kind, limits = FIELDS[key].type, FIELDS[key].metadata
    candidates = ["true", "false", "none", "0.125", "0.5", "1", "2", "3", "96", "[1, 2]", "[3]"]
    candidates += loading.values.describe(kind, limits).replace(",", "").split()
    found = []
    for text in candidates:
        try:
            parsed = loading.parse_overrides([f"{key}={text}"])[key]
        except InputError:
            continue
        if parsed not in found:
            found.append(parsed)
    return found


@given(name=st.sampled_from(CONFIGS), choices=st.data())
def test_a_retuned_shipped_config_leaves_the_plan_of_a_run_as_it_was(
    name, choices, plan, small_sets, tmp_path_factory
):
    folder = tmp_path_factory.mktemp("retuned")
    data = small_sets / ("classes" if name.startswith("classifier") else "boxes")
    (folder / "mine.yaml").write_text(f"base: {name}\ntrain: {{seed: 5}}")
    config = choices.draw(st.sampled_from([name, folder / "mine.yaml"]))
    command = "--config", config, "--data", data, "--output", folder / "run"
    began = store(plan(*command))
    expected = plan(*command)

    shipped = loading.read_settings(name)
    # The ranks start their all-reduce before any of them can read the run's folder.
    keys = [key for key in FIELDS if key != "train.allreduce"]
    keys = [key for key in keys if len(some_values(key)) > 1]
    key = choices.draw(st.sampled_from([x for x in keys if x in shipped]) | st.sampled_from(keys))
    value = choices.draw(st.sampled_from([x for x in some_values(key) if x != shipped.get(key)]))
    retuned = shipped | loading.settings_from({key: value}, "the test")
    (folder / "configs").mkdir()
    (folder / "configs" / f"{name}.yaml").write_text(yaml.safe_dump(loading.as_texts(retuned)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "SHIPPED", folder / "configs")
        assert loading.read_settings(name)[key] == value
        found = plan(*command)

    assert found.config == began.config
    assert replace(found, dataset=None) == replace(expected, dataset=None)
    assert found.dataset.order_checksum == began.dataset.order_checksum


def test_only_what_the_user_changed_in_their_file_overrides_the_run(plan, dataset, tmp_path):
    def resumed(text, *overrides):
        file.write_text(f"base: {TINY}\n{text}")
        return store(plan("--config", file, "--data", dataset, "--output", run, *overrides)).config

    file, run = tmp_path / "mine.yaml", tmp_path / "run"
    factors = "optimizer: {momentum: 0.5, rate_factors: {backbone: 0.1}}"
    resumed(factors, "train.epochs=3", "train.seed=4")
    unchanged = resumed(factors)
    assert (unchanged.train.epochs, unchanged.train.steps, unchanged.train.seed) == (3, None, 4)
    longer = resumed(f"{factors}\ntrain.steps: 99")
    assert (longer.train.epochs, longer.train.steps) == (None, 99)
    assert longer.optimizer == unchanged.optimizer
    without = resumed("train.steps: 99").optimizer
    assert (without.momentum, without.rate_factors) == (0.9, {})
    with pytest.raises(InputError, match="channels: 16 -> 8"):
        resumed("train.steps: 99\nmodel.pyramid.channels: 8")


def test_a_key_that_leaves_a_recipes_file_keeps_its_value_and_says_so(
    plan, dataset, tmp_path, capsys
):
    file = tmp_path / "mine.yaml"
    command = "--config", file, "--data", dataset, "--output", tmp_path / "run"
    file.write_text("base: auto_small\ndata.size: 96")
    store(plan(*command))
    file.write_text("base: auto_small")
    assert plan(*command).config.data.size == 96
    assert "data.size: 96, not 640" in capsys.readouterr().err


@pytest.mark.parametrize("other", ["ssd_r18_small", "auto_small", "auto"])
def test_another_shipped_config_is_another_run(other, plan, dataset, tmp_path):
    store(plan("--config=retinanet_r18_small", "--data", dataset, "--output", tmp_path))
    with pytest.raises(InputError, match="holds a run with other settings"):
        plan(f"--config={other}", "--data", dataset, "--output", tmp_path)


def test_a_runs_own_config_yaml_can_be_edited_and_does_not_replace_its_first_file(
    plan, dataset, tmp_path
):
    command = "--config", TINY, "--data", dataset, "--output", tmp_path
    began = store(plan(*command))
    file = tmp_path / "config.yaml"
    file.write_text(file.read_text().replace("  steps: 10", "  steps: 20"))
    assert plan("--output", tmp_path).last_step == 20
    assert store(plan("--config", file, "--output", tmp_path)).config_file == began.config_file
    assert plan(*command).last_step == 20


def test_a_project_that_has_moved_finds_its_data(plan, small_sets, tmp_path, monkeypatch):
    shutil.copytree(small_sets / "boxes", tmp_path / "old" / "data")
    (tmp_path / "old" / "mine.yaml").write_text(f"base: {TINY}\ndata.path: data")
    monkeypatch.chdir(tmp_path / "old")
    store(plan("--config=mine.yaml", "--output=run"))
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new"))
    assert plan("--config=mine.yaml", "--output=run").config.data.path == f"{tmp_path}/new/data"


def test_a_pipeline_is_overridden_by_its_edits_and_not_by_a_better_translation(
    plan, dataset, tmp_path, monkeypatch
):
    def resumed(*overrides, **fields):
        file = saved(tmp_path, pipeline_text(tmp_path / "data", **fields))
        words = f"--pipeline_config_path={file}", f"--model_dir={tmp_path / 'run'}"
        return flatten(store(plan(*words, *overrides)).config)

    convert(DataConfig(path=str(dataset)), "tfrecord", tmp_path / "data")
    began = resumed("train.batch_per_rank=8", steps=60)
    assert began["train.steps"] == 30

    translate = pipeline.translate_augmentation
    better = {"data.augment.hue": 0.1, "model.ssd.separable_extras": True}
    monkeypatch.setattr(pipeline, "translate_augmentation", lambda x: translate(x) | better)
    assert resumed(steps=60) == began
    assert resumed(steps=100) == began | {"train.steps": 50}
    assert resumed(steps=100, more="gradient_clipping_by_norm: 3")["optimizer.clip_norm"] == 3
    with pytest.raises(InputError, match="depth_multiplier"):
        resumed(model=pipeline_text().split("train_config")[0].replace("0.25", "0.5"))


def test_slims_job_goes_on_with_more_steps_after_its_records_have_moved(plan, tmp_path):
    def resumed(folder, steps):
        words = [f"--dataset_dir={folder}", f"--max_number_of_steps={steps}", "--batch_size=2"]
        return store(plan(f"--train_dir={tmp_path / 'run'}", "--dataset_name=flowers", *words))

    (tmp_path / "old").mkdir()
    write_slim(tmp_path / "old" / "flowers_train_00000-of-00001.tfrecord", [0, 1] * 2)
    began = resumed(tmp_path / "old", 5)
    longer = resumed((tmp_path / "old").rename(tmp_path / "new"), 9)
    assert (longer.last_step, longer.config.optimizer) == (9, began.config.optimizer)


def test_more_images_do_not_reopen_a_finished_run(plan, tmp_path):
    data, run = tmp_path / "my data", tmp_path / "run"
    write_coco(data, [(48, 64)] * 20)
    command = "--config=auto_small", "--data", data, "--output", run
    began = plan(*command)
    store(began, began.last_step)
    write_coco(data, [(48, 64)] * 24)
    with pytest.raises(InputError, match="holds a finished run") as refusal:
        plan(*command)

    offered = shlex.split(str(refusal.value).splitlines()[-1])
    assert offered[:3] == ["python", "-m", "hvd_detect.train"]
    tuning = plan(*offered[3:])
    assert (tuning.start.step, tuning.config.model.init_from) == (0, str(run))
    assert len(tuning.dataset.train.examples) == 22
    assert plan(*command, "train.epochs=999").start.step == began.last_step


def test_a_newer_format_is_refused(plan, dataset, tmp_path):
    store(plan("--config", TINY, "--data", dataset, "--output", tmp_path))
    (file,) = tmp_path.glob("checkpoints/*/state.json")
    file.write_text(
        json.dumps({"format_version": json.loads(file.read_text())["format_version"] + 1})
    )
    with pytest.raises(InputError, match="written by a newer hvd_detect"):
        plan("--output", tmp_path)
