"""How the settings learn of the models and backbones, which lie in a higher package.

They are plug-ins: this file alone knows where their specs are listed, and looks them up by name
when a config is first made. So no module may make a `Config` or read its keys while
`models/registry.py` is being imported. Specs do not import TensorFlow.
"""

import pkgutil
import sys
from collections.abc import Mapping
from typing import Any


def models() -> Mapping[str, Any]:
    """Each of our own `ModelSpec`s, by its `model.type`."""
    return pkgutil.resolve_name("hvd_detect.models.registry:SPECS")


def backbones() -> Mapping[str, Any]:
    """Each of our own `BackboneSpec`s, by its `model.backbone`."""
    return pkgutil.resolve_name("hvd_detect.models.backbones.specs:BACKBONES")


def backbone_of(model: object) -> Any:
    """The `BackboneSpec` that a `ModelConfig` names."""
    return pkgutil.resolve_name("hvd_detect.models.backbones.specs:backbone_of")(model)


def family_sections() -> dict[str, type]:
    """The dataclass of each section that a family adds under `model`."""
    sections: dict[str, type] = {}
    for spec in models().values():
        for name, section in spec.defines.items():
            if sections.setdefault(name, section) is not section:
                raise TypeError(f"two families of models define the section model.{name}")
    return sections


def sections_of(model_type: str) -> tuple[str, ...] | None:
    """The sections that a model declares, or None if it may read any.

    A stored run may name a stranger's module, so a user's own model is not imported here.
    """
    if model_type in models():
        return models()[model_type].sections
    module, _, name = model_type.partition(":")
    if module not in sys.modules:
        return None
    spec = vars(sys.modules[module]).get(name)
    sections = getattr(spec, "sections", None)
    if not isinstance(sections, tuple):
        return None
    # The loader and the scorer read this section, whether or not the model does.
    if getattr(spec, "targets", None) == "keypoints":
        return (*sections, "keypoints")
    return sections
