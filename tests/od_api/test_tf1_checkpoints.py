import numpy as np
import pytest
import tensorflow as tf

from hvd_detect.config.loading import make_config, parse_overrides
from hvd_detect.errors import InputError
from hvd_detect.models.model import build_model
from hvd_detect.models.registry import resolve_model
from hvd_detect.od_api.slim_scopes import backbone_names, prefixes_of, scope_of
from hvd_detect.weights.tensorflow.finding import locate
from tests.od_api.pipelines import load
from tests.od_api.slim_networks import inception_v3, resnet_v1_50

PIXELS = tf.constant(np.random.default_rng(0).uniform(0, 255, (2, 96, 96, 3)), tf.float32)


def classifier(backbone, *overrides):
    fixed = [
        "model.type=classifier",
        "model.weights=none",
        "model.norm=frozen",
        "data.stretch=true",
    ]
    settings = parse_overrides([*fixed, f"model.backbone={backbone}", *overrides])
    return resolve_model(make_config(settings).model)


def assert_same_features(model, expected):
    found = model.backbone(PIXELS)[5]
    assert np.linalg.norm(found - expected) < 1e-4 * np.linalg.norm(expected)


def test_slims_inception_v3_gives_its_features_and_its_last_layer_where_that_fits(tmp_path, capsys):
    network, expected = inception_v3(PIXELS)
    prefix = network.save(tmp_path / "inception_v3.ckpt")
    load(model := build_model(classifier("inception_v3"), 1001), prefix, range(1001))
    assert_same_features(model, expected)
    assert capsys.readouterr().out.endswith("backbone, head\nstarting fresh: nothing\n")
    with pytest.raises(InputError, match=r"(?s)has no resnet_v1_50, but InceptionV3.*weights=auto"):
        load(build_model(classifier("resnet50", "model.resnet.layout=caffe"), 2), prefix, [1, 2])


def test_a_tf1_detectors_resnet_is_ours_in_caffes_layout(tmp_path):
    network, expected = resnet_v1_50(PIXELS, "FirstStageFeatureExtractor/resnet_v1_50")
    model = build_model(classifier("resnet50", "model.resnet.layout=caffe"), 2)
    load(model, network.save(tmp_path / "model.ckpt"), [1, 2])
    assert_same_features(model, expected)


@pytest.mark.parametrize(
    ("backbone", "count", "some"),
    [
        ("mobilenet_v1", 27, "Conv2d_0 Conv2d_1_depthwise Conv2d_13_pointwise"),
        ("mobilenet_v2", 52, "Conv expanded_conv/project expanded_conv_16/depthwise Conv_1"),
        ("mobilenet_v3_small", 52, "Conv expanded_conv_10/squeeze_excite/Conv_1 Conv_1"),
        ("inception_v2", 13, "Conv2d_1a_7x7 Conv2d_2c_3x3 Mixed_3b Mixed_5c"),
        ("vgg16", 13, "conv1/conv1_1 conv5/conv5_3"),
        pytest.param(
            *("inception_resnet_v2", 89, "Repeat_1/block17_20/Conv2d_1x1 Block8 Conv2d_7b_1x1"),
            marks=pytest.mark.lengthy,
        ),
    ],
)
def test_each_layer_has_a_scope_of_slims(backbone, count, some):
    names = backbone_names(build_model(classifier(backbone, "model.norm=group"), 2).variables)
    scopes = {scope_of(backbone, name)[0] for name in names}
    assert len(scopes) == count and set(some.split()) <= scopes


def test_slims_scopes_choose_our_layers():
    config = classifier("resnet50")
    scopes = ["resnet_v1_50/logits", "resnet_v1_50/block4/unit_3"]
    expected = "head", *(f"backbone/stage4/block2/conv{n}/" for n in (1, 2, 3))
    assert prefixes_of(scopes, config, "--trainable_scopes") == expected
    with pytest.raises(InputError, match='--trainable_scopes: "InceptionV3/Mixed_7c" is not'):
        prefixes_of(["InceptionV3/Mixed_7c"], config, "--trainable_scopes")


def test_a_checkpoint_is_found_from_any_of_its_files_or_folders(tmp_path):
    (folder := tmp_path / "checkpoint").mkdir()
    for name in ("ckpt-9.index", "ckpt-10.index", "ckpt-10.data-00000-of-00001", "._ckpt-99.index"):
        (folder / name).write_text("damaged")
    prefix = str(folder / "ckpt-10")
    for given in (prefix, f"{prefix}.index", f"{prefix}.data-00000-of-00001", folder, tmp_path):
        assert locate(str(given)) == prefix
    with pytest.raises(InputError, match=r"(?s)does not exist. Did you mean .*ckpt-10.*ImageNet"):
        locate(str(folder / "model.ckpt"))
    with pytest.raises(InputError, match=r"(?s)cannot be read.*ImageNet"):
        load(build_model(classifier("mobilenet_v1", "model.depth_multiplier=0.25"), 2), prefix, [1])
