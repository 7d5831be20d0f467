"""Published detectors in the commands: fine-tuning, scoring, predicting and exporting."""

import json
import os
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from matplotlib.cbook import get_sample_data

from hvd_detect import api
from hvd_detect.cli.entry import request_for
from hvd_detect.cli.opening import open_model
from hvd_detect.config.loading import read_settings
from hvd_detect.errors import InputError
from hvd_detect.evaluation.scoring import score_opened
from hvd_detect.inference.prediction import overlaps
from hvd_detect.models.model import build_model
from hvd_detect.models.registry import resolve_model
from hvd_detect.od_api.zoo_model import read_architecture
from hvd_detect.runs import checkpoints
from hvd_detect.training.planning.new_run import settle_recipe
from hvd_detect.training.planning.plan import make_plan
from hvd_detect.weights.downloads import UnavailableError
from hvd_detect.weights.loading import load_first_weights
from hvd_detect.weights.pretrained import opening
from hvd_detect.weights.pretrained.catalogue import CATALOGUE
from hvd_detect.weights.pretrained.coco import COCO
from hvd_detect.weights.pretrained.opening import open_published
from hvd_detect.weights.pretrained.source import ConvertedModel, PretrainedSource
from tests.launching import JOBS, launcher, records, run, tiny_config
from tests.od_api.shared_files import OD_API, needs_od_api, write_zoo_checkpoint
from tests.pretrained.generated import write_model
from tests.pretrained.hub import or_skip
from tests.released.first_steps import eagerly
from tests.sample_data import write_coco


@pytest.fixture(scope="module")
def detr():
    return or_skip(lambda: open_published("pretrained:detr_r50"))


def first_model(world, data, output, *overrides, config=None):
    plan = make_plan(request_for(config, str(data), None, str(output), overrides), world.placements)
    classes = plan.dataset.train.classes
    model = build_model(plan.config.model, len(classes))
    load_first_weights(model, classes, [], plan.published)
    return plan.config, model


def test_a_name_brings_its_model_its_recipe_and_the_classes_that_it_shares(
    detr, world, tmp_path, capsys
):
    write_coco(tmp_path / "data", [(48, 64)] * 20, names=("Teddy_Bear", "raccoon"))
    given = "model.init_from=pretrained:detr_r50", "optimizer.learning_rate=3e-4"
    config, model = first_model(world, tmp_path / "data", tmp_path / "run", *given)
    assert (config.model.type, config.data.size, config.optimizer.clip_norm) == ("detr", 320, 0.1)
    assert config.optimizer.learning_rate == 3e-4
    kernel, theirs = (
        model.variables["head/classes/kernel"],
        detr.read_weights()["head/classes/kernel"],
    )
    np.testing.assert_array_equal(kernel.numpy()[:, [0, 2]], theirs[:, [77, 80]])
    printed = capsys.readouterr().out
    assert "1 of 2; new: raccoon" in printed and "starting fresh: nothing" in printed


def test_detrs_backbone_starts_another_detector_and_its_whole_does_not(detr):
    resnet50 = "model.backbone=resnet50", "model.backbone_width=64"
    model = build_model(tiny_config(*resnet50, "model.weights=pretrained:detr_r50").model, 2)
    load_first_weights(model, ["a", "b"], [])
    name = "backbone/stage4/block2/conv3/variance"
    np.testing.assert_array_equal(model.variables[name], detr.read_weights()[name])
    with pytest.raises(InputError, match=r"(?s)another kind of model.*model.weights=pretrained"):
        load_first_weights(model, ["a", "b"], [], detr)


@pytest.mark.parametrize(
    ("images", "size", "name"),
    [(20, (48, 64), "dfine_n"), (300, (48, 64), "dfine_s"), (20, (900, 1200), "dfine_s")],
)
def test_auto_chooses_by_the_data_and_names_other_ways_without_the_weights(
    images, size, name, tmp_path, monkeypatch
):
    def offline(source, averaged):
        raise UnavailableError(f"{source} is not in the cache")

    monkeypatch.setattr(opening, "open_published", offline)
    write_coco(tmp_path, [size] * images)
    with pytest.raises(InputError, match=rf"(?s)pretrained:{name} is not.*detr_r50.*auto_small"):
        settle_recipe(read_settings("auto") | {"data.path": str(tmp_path)})


@pytest.mark.lengthy
def test_auto_on_a_folder_trains_on_two_ranks_and_resumes_without_it(dataset, world, tmp_path):
    folder, output = write_model("dfine_n", tmp_path / "dfine"), tmp_path / "run"
    settings = {"model.init_from": folder, "data.size": 64, "train.eval_every": 0}
    settings |= {"model.norm": "frozen", "model.frozen_stages": 5, "train.batch_per_rank": 1}
    words = ["--config=auto", f"--data={dataset}", f"--output={output}", "train.steps=1"]
    words += [f"{key}={value}" for key, value in settings.items()]
    printed = run([*launcher(2), *JOBS, json.dumps([["train", *words]])])
    assert printed.count("starting fresh: nothing") == 1 and "as D-FINE is fine-tuned" in printed
    shutil.rmtree(folder)
    with eagerly():
        api.train("auto", dataset, output, settings | {"train.steps": 2})
    assert [line["images"] for line in records(output)] == [2, 4]
    config = checkpoints.read_state(checkpoints.find_checkpoint(output)).config
    assert (config.optimizer.learning_rate, config.data.augment.mosaic) == (1.6e-3, 0.8)


@needs_od_api
@pytest.mark.lengthy
def test_a_zoos_archive_predicts_and_starts_a_run_as_it_is_downloaded(world, dataset, tmp_path):
    name = "ssd_mobilenet_v2_fpnlite_320x320_coco17_tpu-8"
    folder = tmp_path / "generated"
    write_zoo_checkpoint(name, folder / "checkpoint")
    shutil.copy(OD_API / "pipelines/tf2" / f"{name}.config", folder / "pipeline.config")
    with tarfile.open(path := tmp_path / "generated.tar.gz", "w:gz", compresslevel=1) as archive:
        archive.add(folder, folder.name)
    expected = np.load(OD_API / "zoo" / name / "expected.npz")
    pairs = zip(expected["detection_classes"], expected["detection_scores"], strict=True)
    best = [(COCO[id], score) for id, score in pairs if id in COCO][:10]
    found = api.load(path)(OD_API / "zoo" / "image.png", threshold=0)[:10]
    assert [x.category for x in found] == [category for category, _ in best]
    assert [x.score for x in found] == pytest.approx([score for _, score in best], abs=1e-3)
    config, _ = first_model(world, dataset, tmp_path / "run", f"model.init_from={folder}")
    assert (config.model.ssd.form, config.data.size) == ("fpnlite", 320)


@needs_od_api
def test_each_name_of_the_zoo_has_a_pipeline_that_gives_a_valid_model():
    files = [Path(x.origin).name for x in CATALOGUE.values() if x.origin.endswith(".tar.gz")]
    pipelines = {
        _model_name(path.stem): path for path in sorted(OD_API.glob("pipelines/*/*.config"))
    }
    # The other four archives' pipelines are not among the official ones.
    known = [pipelines[name] for name in map(_model_name, files) if name in pipelines]
    assert len(known) == len(files) - 4
    for path in known:
        found = read_architecture(path)
        config = PretrainedSource.of(
            path.name, lambda x=found: ConvertedModel(x.settings, {}, {})
        ).config
        assert found.classes == 90 and resolve_model(config.model).norm == "frozen"


def _model_name(file):
    name = re.sub("^efficientdet", "ssd_efficientdet", file.replace("hg104", "hourglass104"))
    name = re.sub(r"(efficientdet_d\d)_\d+x\d+", r"\1", name)
    return re.sub(r"(_coco(1[47])?)(?![a-z]).*", r"\1", name)


@pytest.mark.lengthy
@pytest.mark.parametrize("name", ["detr_r50", "dfine_n", "dfine_s"])
def test_a_published_file_scores_wherever_it_can_be_downloaded(name, world):
    """On a portrait; and on COCO's val2017, or a part of it, where COCO_VAL names that."""
    model = or_skip(lambda: open_model(Path(f"pretrained:{name}")), name == "detr_r50")
    portrait = get_sample_data("grace_hopper.jpg", asfileobj=False)
    size = {"data.size": 400, "data.short_side": 400} if name == "detr_r50" else {}
    found = api.load(f"pretrained:{name}", size)(portrait, threshold=0.5)
    person = next(each for each in found if each.category == "person")
    assert overlaps(np.array([person.box]), np.array([[10, 20, 512, 600]])) > 0.8
    if annotations := os.environ.get("COCO_VAL"):
        ap = score_opened(model, annotations, {}, world)["bbox/AP"]
        assert 100 * ap > CATALOGUE[name].ap - 5
