"""A new backbone is one file and one entry, because other code asks its spec and not its name."""

import ast
import subprocess

import pytest

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.models.backbones.specs import BACKBONES, backbone_of
from tests.launching import PYTHON, ROOT

PACKAGE = ROOT / "hvd_detect"
# The specs, and the importers, which know each network's layers in another library's files.
MAY_TEST_NAMES = (
    "models/backbones/specs.py",
    "weights/keras.py",
    "weights/tensorflow/tf1.py",
    "weights/tensorflow/tf2.py",
    "od_api/slim_scopes.py",
)
PARTIAL_TESTS = ("startswith", "endswith", "removeprefix", "removesuffix")


def is_backbone_name(node):
    """Whether that is `backbone`, `config.backbone` or `settings["model.backbone"]`."""
    match node:
        case ast.Name(id="backbone") | ast.Attribute(attr="backbone"):
            return True
        case ast.Subscript(slice=ast.Constant("model.backbone")):
            return True
    return False


def texts_in(node):
    constants = [each.value for each in ast.walk(node) if isinstance(each, ast.Constant)]
    return [value for value in constants if isinstance(value, str)]


def looks_at_a_name(node, names):
    match node:
        case ast.Compare(left=left, comparators=others):
            names_one = any(text in names for text in texts_in(node))
            return names_one or any(map(is_backbone_name, [left, *others]))
        case ast.Call(func=ast.Attribute(value=subject, attr=method)) if method in PARTIAL_TESTS:
            return is_backbone_name(subject)
        case ast.Match(subject=subject):
            return is_backbone_name(subject)
    return False


def lines_that_test_a_name(source, names=BACKBONES):
    nodes = ast.walk(ast.parse(source))
    return sorted({node.lineno for node in nodes if looks_at_a_name(node, names)})


def test_only_specs_and_importers_test_a_backbones_name():
    found = []
    for path in sorted(PACKAGE.rglob("*.py")):
        name = path.relative_to(PACKAGE).as_posix()
        if name in MAY_TEST_NAMES:
            continue
        # A pipeline config spells some of its feature extractors as we spell our backbones.
        names = () if name.startswith("od_api/") else BACKBONES
        found += [f"{name}:{line}" for line in lines_that_test_a_name(path.read_text(), names)]
    assert not found, f"Declare a property on BackboneSpec, and ask that in: {', '.join(found)}"


@pytest.mark.parametrize(
    "source",
    [
        'config.backbone.startswith("mobile")',
        'settings["model.backbone"].endswith("cpu")',
        "config.model.backbone in SOME",
        'name != "vgg16"',
        'name in ("resnet18", "resnet34")',
    ],
)
def test_each_way_to_test_a_name_is_noticed(source):
    assert lines_that_test_a_name(source) == [1]


def test_every_spec_names_a_builder_that_exists():
    specs = [*BACKBONES.values(), backbone_of(ModelConfig(backbone="mine:build"))]
    specs += [spec.zoo_spec for spec in specs if spec.zoo_spec]
    for builder in {spec.builder for spec in specs}:
        module, name = builder.split(":")
        tree = ast.parse((PACKAGE / "models" / "backbones" / f"{module}.py").read_text())
        assert name in [getattr(node, "name", None) for node in tree.body]


def test_a_users_backbone_is_not_taken_for_ours_by_how_its_name_starts():
    spec = backbone_of(ModelConfig(backbone="mobilenets:build"))
    assert spec.is_users and spec.width_setting is None


def test_the_specs_are_read_without_tensorflow():
    script = "import sys, hvd_detect.models.backbones.specs; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([PYTHON, "-c", script], cwd=ROOT, check=True)
