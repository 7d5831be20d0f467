"""Each family declares its sections, which decide what a run writes and what it warns of."""

import pickle
import pkgutil
import random
import subprocess
import sys
from dataclasses import asdict
from types import ModuleType

import pytest
import yaml

from hvd_detect.config import extensions
from hvd_detect.config.keys import FIELDS, differences, flatten
from hvd_detect.config.loading import (
    RUN_HEADER,
    from_yaml,
    make_config,
    parse_overrides,
    read_settings,
    shipped_names,
    to_yaml,
)
from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.config.values import describe
from hvd_detect.errors import InputError
from hvd_detect.models.registry import SPECS
from hvd_detect.models.spec import ModelSpec
from hvd_detect.models.unread import unread_keys, warn_of_unread

EVERY_MODELS = {"resnet", "quantisation", "detections", "options"}
TEXTS = ["true", "false", "none", "0.125", "0.5", "1", "2", "7", "96", "[1, 2]", "[8, 9, 10]"]


def config_of(*overrides):
    return make_config(parse_overrides(overrides))


def sections_in(text):
    model = yaml.safe_load(text)["model"]
    return {name for name, value in model.items() if isinstance(value, dict)}


def test_a_key_of_another_family_gets_a_warning_that_names_it(capsys):
    warn_of_unread(config_of("model.gfl.box_weight=50"), {"model.gfl.box_weight"})
    warning = capsys.readouterr().err
    assert "RetinaNet" in warning and "model.gfl.box_weight" in warning
    warn_of_unread(config_of("model.type=gfl", "model.gfl.box_weight=50"), {"model.gfl.box_weight"})
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("setting", "ignored_by", "read_by"),
    [
        ("box_head.stride_16_size=99", "type=gfl", "type=mask_gfl"),
        ("box_head.width=99", "type=mask_gfl", "type=faster_rcnn"),
        ("mask_head.weight=3", "type=faster_rcnn", "type=mask_rcnn"),
        ("mask_head.zoo_side=15", "type=mask_gfl", "type=mask_rcnn pyramid.enabled=false"),
        ("anchors.size=2", "type=gfl", "type=retinanet"),
        ("anchors.offset=cell", "type=centernet", "type=gfl"),
        ("anchors.size=2", "type=ssd", "type=ssd ssd.form=fpn"),
        ("ssd.anchor_ratios=[1]", "type=ssd ssd.form=fpn", "type=ssd"),
        ("ssd.focal_gamma=3", "type=ssd", "type=ssd ssd.form=fpn"),
        ("retinanet.focal_alpha=0.5", "type=retinanet", "retinanet.score_by_iou=false"),
        ("pyramid.channels=64", "type=detr", "type=dfine"),
        ("pyramid.max_level=6", "type=dfine", "type=gfl"),
        ("pyramid.repeats=1", "type=gfl", "type=gfl pyramid.type=bifpn"),
        ("rfcn.bins=2", "type=faster_rcnn", "type=rfcn pyramid.enabled=false"),
        ("keypoints.names=[a]", "type=centernet", "type=keypoint_centernet"),
        ("detections.nms_iou=0.9", "type=dfine", "type=dfine detections.across_classes=true"),
        ("detections.vote=true", "type=dfine detections.across_classes=true", "type=gfl"),
        ("resnet.activation=relu6", "backbone=mobilenet_v2", "backbone=resnet18"),
        ("quantisation.delay=5", "type=ssd", "quantisation.enabled=true"),
        ("ghost_size=2", "norm=group", "type=dfine norm=group dfine.norm=ghost"),
    ],
)
def test_a_key_is_unread_only_where_the_model_ignores_it(setting, ignored_by, read_by):
    def unread(model):
        given = parse_overrides(f"model.{word}" for word in [*model.split(), setting])
        return unread_keys(make_config(given), given)

    assert unread(ignored_by) == [f"model.{setting.partition('=')[0]}"]
    assert unread(read_by) == []


def test_only_the_users_own_keys_are_warned_of():
    config = make_config(read_settings("demo") | {"model.type": "gfl"})
    assert unread_keys(config, {"model.type"}) == []


def test_an_earlier_releases_config_yaml_warns_only_of_what_was_changed(tmp_path):
    def unread(*overrides):
        file = tmp_path / "config.yaml"
        file.write_text(RUN_HEADER + yaml.safe_dump(asdict(config_of(*overrides))))
        given = read_settings(str(file))
        return unread_keys(make_config(given), given)

    assert unread() == []
    assert unread("model.gfl.box_weight=50") == ["model.gfl.box_weight"]


@pytest.mark.parametrize("name", shipped_names())
def test_a_runs_config_yaml_repeats_it_without_a_warning(name, tmp_path):
    settings = read_settings(name)
    if name == "auto_small":
        settings["model.type"] = "gfl"
    file = tmp_path / "config.yaml"
    file.write_text(RUN_HEADER + to_yaml(make_config(settings)))
    given = read_settings(str(file))
    assert unread_keys(make_config(given), given) == []


@pytest.mark.parametrize("kind", SPECS)
def test_config_yaml_holds_only_the_familys_sections(kind):
    text = to_yaml(config_of(f"model.type={kind}", "model.gfl.box_weight=50", "model.detr.heads=2"))
    assert sections_in(text) == {*SPECS[kind].sections, *EVERY_MODELS}


def test_ones_own_model_has_every_section_unless_it_declares_some(monkeypatch):
    module = ModuleType("my_models")
    module.UNDECLARED = ModelSpec("Mine", object)
    module.DECLARED = ModelSpec("Mine", object, sections=("pyramid",))
    module.POSED = ModelSpec("Mine", object, targets="keypoints", sections=("pyramid",))
    monkeypatch.setitem(sys.modules, "my_models", module)
    monkeypatch.setattr(extensions, "load", lambda name, key: pkgutil.resolve_name(name))
    key = "model.gfl.box_weight"

    undeclared = config_of("model.type=my_models:UNDECLARED", f"{key}=50")
    assert sections_in(to_yaml(undeclared)) >= {"gfl", "rpn", "anchors"}
    assert unread_keys(undeclared, {key}) == []
    declared = config_of("model.type=my_models:DECLARED", f"{key}=50")
    assert sections_in(to_yaml(declared)) == {"pyramid", *EVERY_MODELS}
    assert unread_keys(declared, {key}) == [key]
    assert "keypoints" in sections_in(to_yaml(config_of("model.type=my_models:POSED")))


def test_another_familys_setting_does_not_make_another_run():
    assert differences(config_of("model.gfl.box_weight=50"), config_of()) == {}
    changed = config_of("model.retinanet.box_weight=50")
    assert list(differences(changed, config_of())) == ["model.retinanet.box_weight"]
    assert changed != config_of()


def random_config(kind, seed):
    """A valid config of that model, with random values for keys of any family."""
    generator = random.Random(seed)
    config = config_of(f"model.type={kind}")
    for key in generator.sample([key for key in FIELDS if key != "model.type"], 80):
        choices = describe(FIELDS[key].type, FIELDS[key].metadata).replace(",", "").split()
        for text in generator.sample([*TEXTS, *choices], 8):
            try:
                config = make_config(parse_overrides([f"{key}={text}"]), config)
            except InputError:
                continue
            break
    return config


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", SPECS)
def test_any_config_of_any_family_reads_back(kind, seed):
    config = random_config(kind, f"{kind} {seed}")
    text = to_yaml(config)
    read = from_yaml(text, "config.yaml")
    assert read == config
    assert to_yaml(read) == text
    written = flatten(config)
    changed = {key for key, value in flatten(read).items() if value != written[key]}
    assert {key.split(".")[1] for key in changed}.isdisjoint(sections_in(text))


def test_a_config_goes_to_the_other_ranks_whole():
    config = config_of("model.gfl.box_weight=50")
    sent = pickle.loads(pickle.dumps(config))
    assert isinstance(sent.model, ModelConfig)
    assert flatten(sent) == flatten(config)


@pytest.mark.parametrize("first", ["config.loading", "models.gfl.config", "models.backbones.specs"])
def test_the_sections_are_known_without_tensorflow_in_any_order_of_imports(first):
    script = (
        f"import sys, hvd_detect.{first}\n"
        "from hvd_detect.config.schema import Config\n"
        "assert Config().model.gfl.box_weight == 2 and 'tensorflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
