"""TensorFlow's and Keras's private names stay in system/tf_internals.py."""

import ast
from pathlib import Path

import pytest

import hvd_detect

PACKAGE = Path(hvd_detect.__file__).parent
PRIVATE_MODULES = ("tensorflow.python", "tensorflow.core", "tensorflow.compiler", "keras.src")
# These are private, though they do not start with a single underscore.
UNMARKED = {"__internal__", "inference_fn", "call_preflattened", "call_flat"}
OF_THE_STANDARD_LIBRARY = {"_asdict", "_exit", "_field_defaults", "_fields", "_make", "_replace"}
OF_HOROVOD = {"_allreduce_grads", "_basics"}
# tf_internals.py imports TensorFlow, so it cannot hold this one.
NEEDED_BEFORE_THE_IMPORT = "system/quiet_tensorflow.py: keras.src.optimizers"
# A call of one of these may take a private name as a string.
LOOKUPS = ("getattr", "hasattr", "setattr", ".attr.pop", ".get_attr")


def is_on_self(node):
    return ast.unparse(node.value) in ("self", "cls", "super()")


def own_names(tree):
    """The names of a file's own methods and attributes, which it may use on any object."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and is_on_self(node):
            yield node.attr


def names_in(node):
    """The modules, attributes and keywords that a node names."""
    match node:
        case ast.Import():
            yield from (alias.name for alias in node.names)
        case ast.ImportFrom():
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        case ast.Attribute():
            yield node.attr
        case ast.keyword(arg=str(name)):
            yield name
        case ast.Constant(value=str(text)) if text.startswith(PRIVATE_MODULES):
            yield text
        case ast.Call() if ast.unparse(node.func).endswith(LOOKUPS):
            constants = (each.value for each in node.args if isinstance(each, ast.Constant))
            yield from (value for value in constants if isinstance(value, str))


def is_private(name):
    if name in UNMARKED or name.startswith(PRIVATE_MODULES):
        return True
    return name.startswith("_") and not name.startswith("__")


def private_uses(source):
    """Each use of another library's private name, as (line, name)."""
    tree = ast.parse(source)
    allowed = {*own_names(tree), *OF_THE_STANDARD_LIBRARY, *OF_HOROVOD}
    for node in ast.walk(tree):
        for name in names_in(node):
            if is_private(name) and name not in allowed:
                yield node.lineno, name


@pytest.mark.parametrize(
    "source",
    [
        "from tensorflow.python.eager import context",
        "from tensorflow import python",
        "tf.__internal__.get_enclosing_xla_context()",
        "tensor._shape_tuple()",
        "getattr(model, '_functional')",
        "Trace('train', _r=1)",
        "module.startswith('keras.src.')",
    ],
)
def test_each_kind_of_use_is_found(source):
    assert list(private_uses(source))


def test_only_tf_internals_uses_private_names():
    offenders = []
    for path in sorted(PACKAGE.rglob("*.py")):
        if path != PACKAGE / "system" / "tf_internals.py":
            for _, name in private_uses(path.read_text()):
                offenders.append(f"{path.relative_to(PACKAGE)}: {name}")
    assert offenders == [NEEDED_BEFORE_THE_IMPORT], "Move the others into system/tf_internals.py."
