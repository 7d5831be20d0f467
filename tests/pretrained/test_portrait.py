"""A published detector must find the person in a portrait. One of the user's own need not."""

import json
import shutil
import tarfile

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from hvd_detect.cli.entry import request_for
from hvd_detect.models.detections import Detections
from hvd_detect.models.model import build_model
from hvd_detect.training.planning.plan import make_plan
from hvd_detect.weights.loading import load_first_weights
from hvd_detect.weights.pretrained import opening, portrait
from hvd_detect.weights.pretrained.catalogue import fetch, original_of
from hvd_detect.weights.pretrained.coco import COCO
from hvd_detect.weights.pretrained.opening import open_published
from hvd_detect.weights.pretrained.portrait import ImporterError, check_once
from hvd_detect.weights.pretrained.source import PretrainedSource
from tests.launching import JOBS, launcher, run, tiny_config
from tests.od_api.shared_files import OD_API, needs_od_api, write_zoo_checkpoint
from tests.pretrained.generated import write_model
from tests.pretrained.hub import or_skip

LENGTHY = pytest.mark.lengthy
AT_FAULT = "(?s)grace_hopper.jpg.*Our importer is at fault"
SOURCE = PretrainedSource("pretrained:dfine_n", {}, COCO, dict)
ARRAYS = {"kernel": np.zeros(2, np.float32)}


def swapped_detr(folder, first, second):
    published = or_skip(lambda: fetch("detr_r50"))
    saved = load_file(published / "model.safetensors")
    saved[first], saved[second] = saved[second], saved[first]
    save_file(saved, folder / "model.safetensors")
    shutil.copy(published / "config.json", folder)
    return folder


@LENGTHY
def test_the_real_detr_passes(answers):
    or_skip(lambda: open_published("pretrained:detr_r50"))
    assert [each.suffix for each in answers.cache.rglob("*.*")] == [".passed"]


@LENGTHY
def test_a_detector_that_stretches_its_images_passes(answers, tmp_path, capsys):
    published = or_skip(lambda: fetch("detr_r50"))
    (tmp_path / "model.safetensors").symlink_to(published / "model.safetensors")
    (tmp_path / "config.json").write_text((published / "config.json").read_text() + " ")
    (tmp_path / "preprocessor_config.json").write_text('{"size": {"height": 256, "width": 384}}')
    open_published(tmp_path)
    assert [each.suffix for each in answers.cache.rglob("*.*")] == [".passed"]
    assert "finds no person" not in capsys.readouterr().err


def test_detr_with_two_tensors_swapped_is_refused(tmp_path):
    """Even so it finds the person, but not as the original does."""
    names = (f"model.decoder.layers.2.encoder_attn.{x}_proj.weight" for x in ("q", "out"))
    with pytest.raises(ImporterError, match=f"{AT_FAULT}.*copy of pretrained:detr_r50"):
        open_published(swapped_detr(tmp_path, *names))


@LENGTHY
def test_a_wrong_mapping_stops_every_use_of_a_name(tmp_path, monkeypatch):
    names = (f"model.backbone.conv_encoder.model.layer1.{n}.conv2.weight" for n in range(2))
    folder = swapped_detr(tmp_path, *names)
    monkeypatch.setattr(opening, "fetch", lambda _: folder)
    for weights in ("pretrained:detr_r50", folder):
        settings = "model.backbone=resnet50", "model.backbone_width=64", f"model.weights={weights}"
        with pytest.raises(ImporterError, match=AT_FAULT):
            load_first_weights(build_model(tiny_config(*settings).model, 1), ["a"], [])


@LENGTHY
def test_two_ranks_stop_with_one_message(dataset, tmp_path):
    folder = write_dfine_of_coco(tmp_path / "dfine-nano-coco")
    words = [f"--data={dataset}", f"--output={tmp_path / 'run'}", f"model.init_from={folder}"]
    printed = run([*launcher(2), *JOBS, json.dumps([["train", *words]])], status=1)
    assert printed.count("Our importer is at fault") == 1 and "Traceback" not in printed
    assert not (tmp_path / "run").exists()


def write_dfine_of_coco(folder):
    config = json.loads((write_model("dfine_n", folder) / "config.json").read_text())
    config["id2label"] = dict(enumerate(COCO.values()))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def answers(tmp_path, monkeypatch):
    """Gives the test an empty cache. Once `give` is called, every model gives that answer."""

    class Answers:
        cache = tmp_path / "cache"
        calls = 0

        def give(self, score=0.9, box=(0, 0, 512, 600), label=0):
            def detect(*_, **__):
                self.calls += 1
                return Detections(np.float32([box]), np.float32([score]), np.array([label]))

            monkeypatch.setattr(portrait, "_detect", detect)

    monkeypatch.setenv("XDG_CACHE_HOME", str(Answers.cache))
    return Answers()


@pytest.mark.parametrize(
    "answer", [{"score": 0.1}, {"score": np.nan}, {"label": 1}, {"box": (200, 100, 400, 300)}]
)
def test_a_weak_or_wrong_answer_is_refused_each_time(answers, answer):
    answers.give(**answer)
    for _ in range(2):
        with pytest.raises(ImporterError, match=AT_FAULT):
            check_once(SOURCE, ARRAYS, "dfine_n")


def test_a_pass_is_remembered_until_the_weights_or_our_code_change(answers, monkeypatch):
    answers.give()
    for _ in range(2):
        check_once(SOURCE, ARRAYS, "dfine_n")
    assert answers.calls == 1
    check_once(SOURCE, {"kernel": np.ones(2, np.float32)}, "dfine_n")
    check_once(SOURCE._replace(settings={"data.size": 320}), ARRAYS, "dfine_n")
    monkeypatch.setattr(portrait, "code_fingerprint", lambda: "of a later release")
    check_once(SOURCE, ARRAYS, "dfine_n")
    assert answers.calls == 4


def test_a_cache_that_cannot_be_written_stops_nothing(answers, capsys):
    answers.give()
    answers.cache.touch()
    check_once(SOURCE, ARRAYS, "dfine_n")
    assert "is checked again each time" in capsys.readouterr().err


def test_a_model_of_ones_own_is_not_refused(answers, tmp_path, capsys):
    answers.give(score=0.1)
    open_published(write_model("dfine_n", tmp_path / "a" / "dfine-nano-coco"))
    assert answers.calls == 0
    folder = write_dfine_of_coco(tmp_path / "mine")
    for _ in range(2):
        open_published(folder)
        assert "finds no person" in capsys.readouterr().err
    assert answers.calls == 1
    with pytest.raises(ImporterError, match="by its name"):
        open_published(folder.rename(tmp_path / "dfine-nano-coco"))


def test_a_copy_is_known_by_its_checksum_or_else_by_its_name(tmp_path):
    for folder, original in [
        ("models--ustc-community--dfine-small-coco/snapshots/0123abc", "dfine_s"),
        ("ssd_mobilenet_v1_coco_2018_01_28", "ssd_mobilenet_v1"),
        ("my_ssd_mobilenet_v1_coco_2018_01_28", None),
        ("detr-resnet-50", None),
    ]:
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "config.json").write_text("{}")
        assert original_of(tmp_path / folder) == original


@needs_od_api
@LENGTHY
def test_generated_weights_under_a_name_of_the_zoo_are_refused(world, tmp_path, capsys):
    name = "ssd_mobilenet_v2_fpnlite_320x320_coco17_tpu-8"
    folder = tmp_path / name
    write_zoo_checkpoint(name, folder / "checkpoint")
    shutil.copy(OD_API / "pipelines/tf2" / f"{name}.config", folder / "pipeline.config")
    with tarfile.open(tmp_path / "renamed.tar", "w") as archive:
        archive.add(folder, name)
    with pytest.raises(ImporterError, match=AT_FAULT):
        open_published(tmp_path / "renamed.tar")
    with pytest.raises(ImporterError, match=AT_FAULT):
        overrides = [f"model.init_from={folder}/checkpoint/ckpt-0", "model.type=ssd"]
        request = request_for(None, "shapes", None, str(tmp_path / "run"), overrides)
        make_plan(request, world.placements)
    # A later checkpoint there is of the user's own training.
    for file in list(folder.glob("checkpoint/ckpt-0.*")):
        shutil.copy(file, file.with_name(file.name.replace("ckpt-0", "ckpt-9")))
    open_published(folder)
    assert "finds no person" in capsys.readouterr().err
