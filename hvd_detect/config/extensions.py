"""Extensions: the user's own code, which a setting names as module:name.

Importing a module runs its code, and a stored run may come from a stranger. So a name is loaded
only if the user has given it in this process, or has allowed its module.
"""

import pkgutil
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from hvd_detect.config.keys import EXTENSIBLE
from hvd_detect.errors import InputError
from hvd_detect.system.quiet_tensorflow import tensorflow

KEYS = EXTENSIBLE

_allowed: set[str] = set()
# The objects that were given in Python, by the names that `register` made for them.
_objects: dict[str, object] = {}


def is_extension(value: str) -> bool:
    """Whether a setting's value is a module:name."""
    return ":" in value


def named_in(settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each key that names an extension, with that name."""
    found = []
    for key in KEYS:
        value = settings.get(key) or ()
        names = [value] if isinstance(value, str) else value
        found += [(key, name) for name in names if is_extension(name)]
    return found


def allow(names: Iterable[str]) -> None:
    """Allows imports. Each name is a module:name, or a module for all of its names."""
    _allowed.update(names)


def is_allowed(name: str) -> bool:
    """Whether the user has given that module:name in this process, or has allowed its module."""
    module = name.partition(":")[0]
    return name in _objects or name in _allowed or module in _allowed


def load(name: str, key: str) -> Any:
    """The object of that name. `key` is the setting that names it."""
    if name in _objects:
        return _objects[name]
    module = name.partition(":")[0]
    if not is_allowed(name):
        raise InputError(
            f"the run has {key}={name}, and importing that module runs its code. If you trust it, "
            f'add --allow-import {module}, or in Python allow_import=["{module}"].'
        )
    # The module is likely to import TensorFlow, which would then start with all its noise.
    tensorflow()
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        fix = "Start in its folder, or put that on PYTHONPATH."
        if name.endswith("_object"):
            fix = "It was given to api.train as an object, so give it again in Python."
        raise InputError(f"{key}: {name} cannot be imported: {error}. {fix}") from error


def load_instance(name: str, key: str) -> Any:
    """The object of that name, or if that is a class, an instance made without arguments."""
    found = load(name, key)
    try:
        return found() if isinstance(found, type) else found
    except TypeError as error:
        raise InputError(
            f"{key}: {name} cannot be made without arguments: {error}. Name an instance of it."
        ) from error


def register(extension: object, taken: set[str]) -> str:
    """Makes an object loadable, and returns its name: one that imports it, where there is one.

    `taken` collects the names within one config, which must differ.
    """
    name = _importable_name(extension)
    if name is None:
        named: Any = extension if hasattr(extension, "__name__") else type(extension)
        stem = f"{_module_name(named.__module__)}:{re.sub('[<>]', '', named.__name__)}"
        name = f"{stem}_object"
        if name in taken:
            name = f"{stem}_{len(taken) + 1}_object"
    taken.add(name)
    _objects[name] = extension
    return name


def _importable_name(extension: object) -> str | None:
    """The public module:name under which an imported module holds the object, if one does."""
    # A ModelSpec is defined beside its builder, and not beside its class.
    builder = getattr(extension, "build", None)
    homes = [getattr(builder, "__module__", ""), getattr(extension, "__module__", ""), "__main__"]
    for module in homes:
        if module not in sys.modules:
            continue
        for name, value in vars(sys.modules[module]).items():
            if value is extension and not name.startswith("_"):
                return f"{_module_name(module)}:{name}"
    return None


def _module_name(module: str) -> str:
    """The name under which another process imports a module. For a script, that is its file's."""
    if module != "__main__":
        return module
    main = sys.modules[module]
    if spec := getattr(main, "__spec__", None):
        return spec.name
    stem = Path(getattr(main, "__file__", "")).stem
    return stem if stem.isidentifier() else module
