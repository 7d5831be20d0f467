"""No command replaces a user's file, and no run or score passes for another."""

import json
import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvd_detect.config.schema import DataConfig
from hvd_detect.data.dataset import DataState, load_dataset, load_for_scoring
from hvd_detect.data.loading.crowded import limit_objects
from hvd_detect.diagnostics.data_report import refuse_other_page, write_report
from hvd_detect.errors import InputError, RunError
from hvd_detect.evaluation.optional_outputs import OptionalOutputs
from hvd_detect.evaluation.results_file import score_results
from hvd_detect.inference.predicting import Job, predict_all
from hvd_detect.runs import checkpoints
from hvd_detect.runs.folder import best_record, stops_early, stored_config
from hvd_detect.runs.rewinding import rewind, way_back
from hvd_detect.runs.stored_model import StoredModel
from hvd_detect.serving.exported import Exported
from hvd_detect.serving.exporting import export
from hvd_detect.training.feed import Feed
from hvd_detect.training.job import train
from hvd_detect.training.planning.plan import make_plan
from hvd_detect.training.planning.request import make_request
from tests.data.formats import look, written
from tests.launching import LEARN, PYTHON, SMALL_GRAPH, TINY, environment, records, tiny_request
from tests.sample_data import make_split, write_class_folders, write_coco, write_image, write_json
from tests.scoring import score_run

STOPPED_WHILE_WRITING = """
import os, signal, sys, time
from hvd_detect import convert
from hvd_detect.data import conversion
conversion.write_coco = lambda *_: (os.kill(os.getpid(), signal.SIGTERM), time.sleep(60))
convert.run_command(convert.main)
"""


def test_predict_replaces_only_its_own_pictures(finished, world, tmp_path):
    def predict(output, pictures=True):
        predict_all(Job(finished, [str(album)], output, 0.4, pictures=pictures), world)
        return json.loads((output / "detections.json").read_text())

    photo = (album := tmp_path / "album") / "pictures" / "cat.jpg"
    write_image(photo, (48, 64), [("cat", [10, 10, 30, 30])], quality=90)
    before = photo.read_bytes()
    assert predict(album, pictures=False)[0]["file_name"] == str(photo)
    with pytest.raises(InputError, match=r"cat\.jpg was not written by this command"):
        predict(album)
    assert photo.read_bytes() == before
    assert predict(album / "found") == predict(album / "found")
    written(album / "found" / "detections.json", '{"mine": 1}')
    with pytest.raises(InputError, match=r"detections\.json was not written"):
        predict(album / "found")


def test_no_other_command_replaces_a_users_file(finished, tmp_path):
    data = write_coco(tmp_path / "data", [(48, 64)] * 3)
    results = write_json(tmp_path / "results.json", [])
    for _ in range(2):
        score_results(results, str(data), 100, OptionalOutputs(plots=tmp_path))
        refuse_other_page(tmp_path / "page.html")
        write_report(look(data), tmp_path / "page.html")
    for name in ("confusion.png", "page.html", "m.onnx.label_map.pbtxt", "run/pictures/val-1.jpg"):
        written(tmp_path / name, "mine")
    for command in (
        lambda: score_results(results, str(data), 100, OptionalOutputs(plots=tmp_path)),
        lambda: refuse_other_page(tmp_path / "page.html"),
        lambda: export(StoredModel.of(finished), Exported("onnx", tmp_path / "m.onnx"), None),
        lambda: stored_config(tmp_path / "run"),
    ):
        with pytest.raises(InputError, match=r"not written by this command|is not a run's"):
            command()


def test_a_full_disk_and_a_signal_are_told_and_leave_nothing(tmp_path):
    data, options = write_coco(tmp_path, [(48, 64)] * 3), {"env": environment(), "text": True}
    with Path("/dev/full").open("w") as full:
        command = [PYTHON, "-m", "hvd_detect.check_data", data, "--json"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, **options)
    assert done.returncode == 1 and "No space left" in done.stderr
    command = [PYTHON, "-c", STOPPED_WHILE_WRITING, data, "--to=coco", f"--output={tmp_path}/a/b"]
    done = subprocess.run(command, capture_output=True, **options)
    assert signal.SIGTERM.name in done.stderr and os.listdir(tmp_path / "a") == []  # noqa: PTH208


def test_sets_and_settings_that_differ_never_share_a_finished_run(
    finished, dataset, world, tmp_path, monkeypatch
):
    def request(data, *overrides):
        return make_request(TINY, str(data), None, None, [*LEARN, *overrides])

    monkeypatch.chdir(tmp_path)
    for name in ("pets.v1", "pets.v2", "other/dataset"):
        write_coco(tmp_path / name, [(48, 64)] * 9)
    assert [request(x).output.name for x in ("pets.v1", "pets.v2")] == [
        "pets.v1-tiny",
        "pets.v2-tiny",
    ]

    shutil.copytree(finished, request(dataset).output)
    assert make_plan(request(dataset, "train.log_every=7"), world.placements).last_step == 150
    for other, message in [
        (request(dataset, "optimizer.learning_rate=0.02"), "learning_rate: 0.01 -> 0.02"),
        (request(dataset, "train.steps=50"), "train.steps: 150 -> 50"),
        (request("other/dataset"), f"holds a run on {dataset}"),
        (tiny_request("other/dataset", request(dataset).output, *LEARN), "the training images"),
    ]:
        with pytest.raises(InputError, match=message):
            make_plan(other, world.placements)
    longer = request(dataset, "optimizer.learning_rate=0.02", "train.steps=160")
    assert make_plan(longer, world.placements).start.step == 150


def test_a_holdout_outlasts_a_new_export(tmp_path):
    def files(split):
        return {Path(each).name for each in split.examples.images}

    config = DataConfig(path=str(file := write_coco(tmp_path, [(48, 64)] * 40)))
    first = load_dataset(config, "boxes")
    past, content = (
        DataState(first.train.classes, 0.1, first.held_out),
        json.loads(file.read_text()),
    )
    for entry in content["images"]:
        entry["id"] += 3
    for entry in content["annotations"]:
        entry["image_id"] += 3
    write_json(file, content)
    again = load_dataset(config, "boxes")
    assert (files(again.val), again.train_checksum) == (files(first.val), first.train_checksum)
    for number in range(40):
        shutil.copy(tmp_path / "0.png", tmp_path / f"new{number}.png")
        content["images"].append(
            content["images"][0] | {"id": 99 + number, "file_name": f"new{number}.png"}
        )
    write_json(file, content)
    assert files(load_for_scoring(config, None, past, "boxes")) == files(first.val)
    assert len(load_dataset(config, "boxes", past=past).train.examples) == 76
    with pytest.raises(InputError, match="no image that the run held out"):
        load_for_scoring(config, None, past._replace(held_out=(("gone",),)), "boxes")


def test_only_scores_of_one_validation_set_are_compared():
    def scored(step, score, objects, **more):
        return {
            "kind": "val",
            "step": step,
            "bbox/AP": score,
            "classes": {"a": {"objects": objects}},
        } | more

    early = [scored(1, 0.8, 5), scored(2, 0.7, 5, val_checksum=1)]
    later = [scored(3, 0.9, 5, val_checksum=1), scored(4, 0.2, 6, val_checksum=2)]
    assert best_record(early, [1, 2])["step"] == 1 and stops_early(early, 2, 1)
    assert best_record(early + later, [1, 2, 3, 4])["step"] == 4
    assert not stops_early(early + later, 4, 1)


def test_a_diverged_run_is_offered_a_checkpoint_from_before(copy, dataset, world):
    lines = [x | {"loss": 1e9} if x["step"] > 100 and "loss" in x else x for x in records(copy)]
    written(copy / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in lines))
    shutil.copytree(checkpoints.checkpoint_path(copy, 125), checkpoints.checkpoint_path(copy, 25))
    run = copy.rename(copy.with_name("my run"))
    step = max(x for x in checkpoints.saved_steps(run) if x < 100)
    assert shlex.split(way_back(run).splitlines()[-1])[-2:] == [
        f"--output={run}",
        f"--rewind={step}",
    ]
    with pytest.raises(InputError, match="no checkpoint of step 7"):
        rewind(run, 7)
    rewind(run, 125)
    assert make_plan(tiny_request(dataset, run, *LEARN), world.placements).start.step == 125
    assert len(list(run.glob("checkpoints/abandoned-step-00000150-*/state.json"))) == 1


def test_names_that_are_not_utf_8_train_score_resume_and_diverge_in_words(world, tmp_path):
    write_class_folders(data := tmp_path / os.fsdecode(b"donn\xe9es d'un"), 20)
    (data / "cat").rename(data / os.fsdecode(b"caf\xe9"))
    run, settings = data.with_suffix(".run"), ["model.type=classifier", "train.checkpoint_every=1"]
    train(
        tiny_request(data, run, *settings, *SMALL_GRAPH, "train.steps=2", "train.eval_every=2"),
        world,
    )
    assert list(score_run(run, world, best=True)["classes"]) == ["caf\\xe9", "dog"]
    wrecking = ["train.steps=9", "optimizer.learning_rate=1e30", "optimizer.clip_norm=0"]
    with pytest.raises(RunError, match="--rewind="):
        train(make_request(None, None, None, str(run), wrecking), world)


@given(st.integers(3, 40), st.integers(0, 99))
def test_a_crowded_image_keeps_some_objects_and_ignores_the_others(most, seed):
    corners = np.random.default_rng(seed).uniform(0, 90, (30, 2))
    example = make_split("a.png", (99, 99), [{"box": [*x, *(x + 9)]} for x in corners]).examples[0]
    found = limit_objects(example, most, seed)
    assert min(most - 1, 30) <= len(found.labels) <= most
    for box in example.boxes:
        is_kept = (found.boxes == box).all(axis=1) & ~found.crowd
        is_covered = (found.boxes[:, :2] <= box[:2]).all(axis=1) & (
            found.boxes[:, 2:] >= box[2:]
        ).all(axis=1)
        assert (is_kept | (is_covered & found.crowd)).any()


def test_a_step_has_a_bounded_number_of_slots(world, tmp_path):
    content = json.loads((file := write_coco(tmp_path, [(48, 64)] * 2)).read_text())
    content["annotations"] = [
        content["annotations"][0] | {"bbox": [n / 999, 1, 9, 9]} for n in range(9000)
    ]
    plan = make_plan(tiny_request(write_json(file, content), tmp_path / "run"), world.placements)
    requests = Feed(plan, 0).requests(0, plan.global_batch)
    assert max(len(each.example.labels) for each in requests) <= requests[0].slots == 2048
