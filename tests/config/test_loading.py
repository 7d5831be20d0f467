import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvd_detect.config.keys import FIELDS, flatten, updated
from hvd_detect.config.loading import (
    from_yaml,
    make_config,
    parse_overrides,
    read_settings,
    shipped_names,
    to_yaml,
)
from hvd_detect.config.schema import Config
from hvd_detect.errors import InputError


def load(tmp_path, content, *overrides):
    path = tmp_path / "my.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return make_config(read_settings(str(path)) | parse_overrides(overrides))


def test_overrides_beat_the_file_which_beats_its_base(tmp_path):
    (tmp_path / "parent.yaml").write_text("base: retinanet_r18_small\ntrain: {seed: 1, steps: 9}")
    config = load(tmp_path, "base: parent.yaml\ntrain.seed: 2\ndata: {size: 99}", "data.size=64")
    assert (config.model.backbone, config.train.seed, config.data.size) == ("resnet18", 2, 64)
    assert (config.train.steps, config.train.epochs) == (9, None)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("optimizer.learning_rate", "1e-3", 0.001),
        ("train.steps", "9e4", 90000),
        ("train.batch_per_rank", "[3, 2,1]", (3, 2, 1)),
        ("data.path", "2024", "2024"),
        ("data.path", "no", "no"),
        ("model.weights", "None", "none"),
        ("model.backbone", "ResNet18", "resnet18"),
        ("train.micro_batch", "null", None),
        ("train.xla", "False", False),
    ],
)
def test_a_value_is_read_by_its_keys_type(key, text, value, tmp_path):
    assert parse_overrides([f"{key}={text}"])[key] == value
    assert flatten(load(tmp_path, f"{key}: {text}"))[key] == value


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("train:\n  epoch: 3", 'line 2: unknown key "train.epoch". Did you mean "train.epochs"?'),
        ("train: {learning_rate: 1}", 'Did you mean "optimizer.learning_rate"?'),
        ("trian: {epochs: 3}", 'Did you mean "train"?'),
        ("model.type: retina_net", 'Did you mean "retinanet"?'),
        ("train.steps: 2.5", 'train.steps must be a whole number or none, not "2.5"'),
        ("optimizer.learning_rate: 0,01", 'learning_rate must be a number, not "0,01"'),
        ("optimizer.learning_rate: nan", "must be a number"),
        ("optimizer.learning_rate: -1", "learning_rate must be above 0, not -1"),
        ("train.batch_per_rank: [2, 0]", "must be at least 1, not 0"),
        ("data.augment.scale: [2, 1]", "smaller zoom first"),
        ("train: {steps: 1, epochs: 1}", "not both"),
        ("train: {seed: 1, seed: 2}", "set twice"),
        ("model.weights:", 'model.weights must be text, not ""'),
        ("optimizer.rate_factors: 3", "Set one of its keys, as in optimizer.rate_factors.NAME=1"),
        ("optimizer: {rate_factors: {head: -1}}", "rate_factors.head must be at least 0"),
        ("data.transforms: [my.Mosaic]", "must be a list of module:name"),
        ("model.rpn.box_loss: my.loss", "giou or module:name"),
        ("train: 3", "train is a section"),
        ("train:\n\tseed: 1", "line 2: not valid YAML"),
        ("base: my.yaml", "leads back"),
        ("base: retinanet_r18_smal", 'Did you mean "retinanet_r18_small"?'),
        (b"# caf\xe9", "save the file as UTF-8"),
        ("model: &a {pyramid: *a}", 'unknown key "model.pyramid.pyramid"'),
    ],
)
def test_a_slip_is_named(content, message, tmp_path):
    with pytest.raises(InputError, match=re.escape(message)):
        load(tmp_path, content)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_notepad_reads_the_same(encoding, tmp_path):
    assert load(tmp_path, "train:\r\n  seed: 7\r\n".encode(encoding)).train.seed == 7


@given(st.sampled_from(sorted(FIELDS)), st.text(max_size=8))
def test_any_override_is_taken_or_explained(key, text):
    try:
        assert key in parse_overrides([f"{key}={text}"])
    except InputError as error:
        assert key in str(error)


@given(st.floats(1e-9, 9), st.text(min_size=1).map(lambda text: f"/{text}/"))
def test_a_written_config_reads_back(rate, path):
    config = updated(Config(), {"optimizer.learning_rate": rate, "data.path": path})
    assert from_yaml(to_yaml(config), "config.yaml") == config


@pytest.mark.parametrize("name", shipped_names())
def test_shipped_configs_grow_with_the_world_size(name):
    config = make_config(read_settings(name))
    assert config.train.batch_per_rank and config.optimizer.scaling != "none"


@given(st.dictionaries(st.from_regex(r"[a-z][a-z0-9_/.]{0,9}", fullmatch=True), st.floats(0, 9)))
def test_the_keys_of_an_open_section_read_back(factors):
    config = make_config(
        parse_overrides(f"optimizer.rate_factors.{k}={v}" for k, v in factors.items())
    )
    assert config.optimizer.rate_factors == factors
    assert from_yaml(to_yaml(config), "config.yaml") == config == make_config(flatten(config))
