import json
import os

import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import save_file

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.errors import InputError
from hvd_detect.models.backbones.resnet import ResNet
from hvd_detect.nn.norms import group_norm
from hvd_detect.nn.scope import Scope, assign
from hvd_detect.weights.pytorch import import_resnet
from tests.models.make_references import REFERENCES, picture


def resnet(name, width=64):
    config = ModelConfig(backbone=name, backbone_width=width, norm="frozen", frozen_stages=2)
    return ResNet((scope := Scope()).child("backbone"), config), scope.store.variables


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_features_match_pytorchs(name):
    net, variables = resnet(name)
    try:
        assign(variables, import_resnet(f"timm/{name}.a1_in1k", variables, with_norm=True).arrays)
    except InputError as error:
        if os.environ.get("CI") or "Hugging Face" not in str(error):
            raise
        pytest.skip("Hugging Face cannot be reached")
    features = net(tf.constant(picture()[None]))
    for level, stored in json.loads(REFERENCES.read_text())["features"][name].items():
        found = features[int(level)].numpy()[0]
        assert list(found.shape) == stored["shape"]
        print(f"level {level}: {abs(found.ravel()[stored['places']] - stored['values']).max():.1e}")
        np.testing.assert_allclose(found.ravel()[stored["places"]], stored["values"], 0, 1e-3)


@pytest.mark.parametrize(
    ("name", "published"),
    [("resnet34", 21_797_672), ("resnet101", 44_549_160), ("resnet152", 60_192_808)],
)
def test_the_other_depths_have_the_published_size(name, published):
    net, variables = resnet(name)
    learnt = [each for key, each in variables.items() if not key.endswith(("mean", "variance"))]
    classifier = (net.channels[5] + 1) * 1000
    assert sum(each.shape.num_elements() for each in learnt) + classifier == published


def test_frozen_stages_and_frozen_norms_are_not_trained():
    trained = [name for name, each in resnet("resnet18", 8)[1].items() if each.trainable]
    assert {name.split("/")[1] for name in trained} == {"stage2", "stage3", "stage4"}
    assert all(name.endswith("/kernel") for name in trained)


def test_weights_that_cannot_be_loaded_are_an_error(tmp_path):
    stem = {"backbone/stem/kernel": resnet("resnet18", 8)[1]["backbone/stem/kernel"]}
    path = tmp_path / "weights.safetensors"
    kernel = np.arange(8 * 3 * 49, dtype=np.float32).reshape(8, 3, 7, 7)

    def load():
        return import_resnet(str(path), stem, with_norm=True).arrays

    with pytest.raises(InputError, match="does not exist"):
        load()
    path.write_text("<html>Not found</html>")
    with pytest.raises(InputError, match="cannot be read as safetensors"):
        load()
    for tensors, message in [
        ({"other": kernel}, "has no tensor for backbone/stem/kernel"),
        ({"conv1.weight": kernel[:4]}, "gives shape"),
        ({"conv1.weight": kernel, "layer1.2.conv1.weight": kernel}, "deeper network"),
    ]:
        save_file(tensors, path)
        with pytest.raises(InputError, match=message):
            load()
    save_file({"conv1.weight": kernel}, path)
    assert load()["backbone/stem/kernel"][1, 2, 0, 5] == kernel[5, 0, 1, 2]


def test_group_norm_follows_its_definition():
    random = np.random.default_rng(0)
    x, scale, bias = (random.normal(3, 2, s).astype(np.float32) for s in ((2, 3, 5, 16), 16, 16))
    groups = x.reshape(2, 15, 2, 8)
    mean, variance = groups.mean((1, 3), keepdims=True), groups.var((1, 3), keepdims=True)
    expected = ((groups - mean) / np.sqrt(variance + 1e-5)).reshape(x.shape) * scale + bias
    np.testing.assert_allclose(group_norm(tf.constant(x), scale, bias), expected, atol=1e-5)
