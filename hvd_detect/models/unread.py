"""Warns of the settings that a run's model does not read. This needs no TensorFlow."""

from collections.abc import Collection

from hvd_detect.config.keys import FIELDS, flatten
from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.config.schema import Config
from hvd_detect.models.backbones.specs import backbone_of
from hvd_detect.models.registry import spec_of
from hvd_detect.system import console


def warn_of_unread(config: Config, *sources: Collection[str]) -> None:
    """Warns, once, of all those of the user's keys that have no effect on the model.

    Each source holds the keys that were given in one place, such as a file or the command line.
    """
    keys = list(dict.fromkeys(key for given in sources for key in unread_keys(config, given)))
    if not keys:
        return
    name = spec_of(config.model).describe(config.model)
    consequence = "it has" if len(keys) == 1 else "they have"
    console.warn(
        f"{name}, as this run sets it up, does not read {', '.join(keys)}, so {consequence} no "
        "effect. docs/config.md says what each model reads."
    )


def unread_keys(config: Config, given_keys: Collection[str]) -> list[str]:
    """Those of the given keys that are not at their default, and that the model does not read."""
    foreign = config.model.foreign_sections()
    switched_off = _switched_off(config.model)
    values = flatten(config)
    unread = []
    for key, field in FIELDS.items():
        if key not in given_keys or values[key] == field.default:
            continue
        is_switched_off = _is_among(key, switched_off) and not _is_written_out(key, given_keys)
        if is_switched_off or _is_among(key, foreign):
            unread.append(key)
    return unread


def _switched_off(config: ModelConfig) -> set[str]:
    """The keys and sections that the model's family has, but that these settings leave unused."""
    spec = spec_of(config)
    if spec.sections is None:
        return set()
    unread = set(spec.unread_keys(config))
    if not backbone_of(config).reads_resnet_settings:
        unread.add("resnet")
    if spec.backbone_use(config) != "regions":
        unread.add("resnet.strided_head")
    if not config.quantisation.enabled:
        unread |= {"quantisation.delay", "quantisation.momentum"}
    # A norm that is still `auto` may become any kind.
    norms = set(spec.norms(config).values())
    if not norms & {"auto", "ghost"}:
        unread.add("ghost_size")
    if not norms & {"auto", "ghost", "sync"}:
        unread.add("norm_momentum")
    if config.anchors.rounded and spec.has_anchors(config):
        unread.add("anchors.offset")
    return unread


def _is_among(key: str, names: set[str]) -> bool:
    """Whether a key, or its section, is among these names under `model`."""
    return any(key == f"model.{name}" or key.startswith(f"model.{name}.") for name in names)


def _is_written_out(key: str, given_keys: Collection[str]) -> bool:
    """Whether the key's whole section is given, as it is in a run's config.yaml.

    That file also holds what a shipped config set, such as the mask head of `auto_small` in a run
    without masks. The user did not choose those values.
    """
    section = key.rpartition(".")[0]
    return all(other in given_keys for other in FIELDS if other.rpartition(".")[0] == section)
