"""Reads and writes configs: a YAML file over its `base:`, then key=value overrides."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, get_args

import yaml

from hvd_detect.config import extensions, values
from hvd_detect.config.keys import FIELDS, OPEN_SECTIONS, flatten, updated
from hvd_detect.config.schema import Config
from hvd_detect.config.validation import validate
from hvd_detect.config.values import compose
from hvd_detect.errors import InputError, suggestion
from hvd_detect.migrations import missing_from_run_config

# Values by their dotted keys.
Settings = dict[str, Any]

RUN_HEADER = "# Written by hvd_detect. Pass it as --config to repeat the run.\n"

_PACKAGE = Path(__file__).parent.parent
# The shipped configs lie inside an installed package, and beside it in a checkout.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
# To set one of a pair sets the other to none.
_EITHER_OR = [("train.epochs", "train.steps"), ("train.batch_per_rank", "train.global_batch")]
# The prefixes of the keys that can be changed after training.
_ADJUSTABLE = (
    "model.detections.",
    "model.gfl.zooms",
    "model.gfl.mirror",
    "model.rpn.proposals",
    "model.rpn.candidates",
    "data.size",
    "data.short_side",
    "data.pixel_range",
    "data.tile",
    "data.tile_overlap",
    "data.label_map",
    "train.precision",
    "train.xla",
    "scoring.",
)
# The user's own model or backbone may be named again after training, which allows its import.
_GIVEN_AGAIN = ("model.type", "model.backbone")


class _Entry(NamedTuple):
    """A setting that is not parsed yet, and the place that an error about it should name."""

    key: str
    text: values.Text
    place: str


class ConfigFile(NamedTuple):
    """What --config names: the user's own settings, over the shipped config that is their base."""

    base: str | None
    own: Settings

    @property
    def settings(self) -> Settings:
        """The base's settings, overridden by the user's own."""
        if self.base is None:
            return dict(self.own)
        return _read_file(SHIPPED / f"{self.base}.yaml", ()).settings | self.own

    def describe(self) -> dict[str, Any]:
        """The file as a checkpoint records it."""
        return {"base": self.base, "own": as_texts(self.own)}

    @staticmethod
    def can_read(description: Mapping[str, Any]) -> bool:
        """Whether a checkpoint's record is of a YAML file, and not of a translated job."""
        return "own" in description

    @staticmethod
    def described_by(description: Mapping[str, Any]) -> "ConfigFile":
        """The file from which `describe` made that record."""
        return ConfigFile(description["base"], settings_from(description["own"], "state.json"))


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def read_settings(name: str) -> Settings:
    """The settings of a shipped config or a file, over those of its base."""
    return read_config(name).settings


def read_config(name: str, within: Sequence[Path] = ()) -> ConfigFile:
    """Reads a shipped config or a file. `within` are the files that have it as their base."""
    path = _find(name, within[-1] if within else None)
    if any(path.samefile(other) for other in within):
        raise InputError(f"{within[-1]}: its base leads back to {path}. Remove one `base:` line.")
    if path.parent.resolve() == SHIPPED.resolve() and path.suffix == ".yaml":
        return ConfigFile(path.stem, {})
    return _read_file(path, within)


def _read_file(path: Path, within: Sequence[Path]) -> ConfigFile:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    entries = _entries_of(content, str(path))
    if content.startswith(RUN_HEADER.encode()):
        missing = missing_from_run_config([entry.key for entry in entries])
        entries += [_Entry(key, text, str(path)) for key, text in missing.items()]
    bases = [entry for entry in entries if entry.key == "base"]
    if len(bases) > 1:
        raise InputError(f"{bases[1].place}: a config has one base. Remove this line.")
    base = ConfigFile(None, {})
    if bases:
        base = read_config(str(bases[0].text), [*within, path])
    own = _settings([entry for entry in entries if entry.key != "base"])
    return ConfigFile(base.base, base.own | own)


def parse_overrides(overrides: Iterable[str]) -> Settings:
    """The settings of a command line's key=value words."""
    entries = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(
                f'"{override}" is not a setting. Write key=value, without spaces: train.epochs=20.'
            )
        key = key.strip()
        text = text.strip()
        if not text:
            raise InputError(
                f"{key}= has no value. Is a shell variable unset? For none, write none."
            )
        value: values.Text = text
        if text.startswith("[") and text.endswith("]"):
            value = [item for item in text[1:-1].split(",") if item.strip()]
        # The last one wins, so that a script can append its own.
        entries[key] = _Entry(key, value, "command line")
    return _settings(entries.values())


def settings_from(given: Mapping[str, object], place: str) -> Settings:
    """Checks values that code has worked out, as if they were typed."""
    return _settings(_Entry(key, values.as_text(value), place) for key, value in given.items())


def as_texts(settings: Settings) -> dict[str, values.Text]:
    """The settings as texts, which `settings_from` turns back."""
    return {key: values.as_text(value) for key, value in settings.items()}


def parse_adjustments(overrides: Iterable[str], within: tuple[str, ...] = ("",)) -> Settings:
    """Overrides of a trained model's settings, as far as they lie `within` those sections."""
    settings = parse_overrides(overrides)
    given_again = dict(extensions.named_in({key: settings.get(key) for key in _GIVEN_AGAIN}))
    extensions.allow(given_again.values())
    allowed = tuple(key for key in _ADJUSTABLE if key.startswith(within))
    for key, value in settings.items():
        if value is None or key.startswith(allowed) or key in given_again:
            continue
        shown = [f"{prefix}*" if prefix.endswith(".") else prefix for prefix in allowed]
        raise InputError(f"{key} cannot be changed after training. These can: {', '.join(shown)}")
    return settings


def edits(before: Settings, now: Settings) -> Settings:
    """The settings that turn one version of a file into the next. A removed key has its default."""
    defaults = flatten(Config())
    removed = {key: defaults.get(key) for key in before if key not in now}
    changed = {key: value for key, value in now.items() if (key, value) not in before.items()}
    for pair in _EITHER_OR:
        if any(key in removed or key in changed for key in pair):
            changed |= {key: now.get(key, defaults[key]) for key in pair}
    return removed | changed


def make_config(settings: Settings, base: Config | None = None) -> Config:
    """The defaults, or `base`, with these settings. Raises if they do not go together."""
    config = updated(base or Config(), settings)
    validate(config)
    return config


def to_yaml(config: Config) -> str:
    """The config as a run's config.yaml holds it: without the sections of other families."""
    nested = asdict(config)
    for section in config.model.foreign_sections():
        del nested["model"][section]
    return yaml.safe_dump(nested, sort_keys=False, allow_unicode=True)


def from_yaml(text: str, source: str) -> Config:
    """The config in a YAML text that has no base. `source` names the text in errors."""
    return make_config(_settings(_entries_of(text, source)))


def _find(name: str, named_in: Path | None) -> Path:
    """The file that `name` stands for. `named_in` is the file that has it as its base."""
    folder = named_in.parent if named_in else Path()
    own = folder / Path(name).expanduser()
    shipped = SHIPPED / f"{name.removesuffix('.yaml')}.yaml"
    for candidate in (own, shipped):
        if candidate.is_file():
            return candidate
    subject = f"{named_in}: base" if named_in else "config"
    raise InputError(
        f'{subject} "{name}" is neither a file nor a '
        f"shipped config.{suggestion(name, shipped_names())}\n"
        f"Shipped: {', '.join(shipped_names())}"
    )


def _entries_of(content: bytes | str, source: str) -> list[_Entry]:
    root = compose(content, source)
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{source} must hold `key: value` lines, with a space after the colon.")
    return list(_walk(root, "", source))


@cache
def _sections() -> set[str]:
    """The key of each section, such as `data` and `data.augment`."""
    sections = set(OPEN_SECTIONS)
    for key in FIELDS:
        parts = key.split(".")
        sections.update(".".join(parts[:length]) for length in range(1, len(parts)))
    return sections


def _walk(section: yaml.MappingNode, prefix: str, source: str) -> Iterator[_Entry]:
    """A YAML mapping's entries. Only known sections are entered, so aliases cannot add work."""
    for name, node in section.value:
        place = f"{source}, line {name.start_mark.line + 1}"
        if not isinstance(name, yaml.ScalarNode):
            raise InputError(f"{place}: a key must be a plain word.")
        key = prefix + name.value
        if key in _sections() and isinstance(node, yaml.MappingNode):
            yield from _walk(node, f"{key}.", source)
        elif isinstance(node, yaml.ScalarNode):
            if node.value or key not in _sections():
                yield _Entry(key, node.value, place)
        elif isinstance(node, yaml.SequenceNode):
            items = [item.value if item.id == "scalar" else "..." for item in node.value]
            yield _Entry(key, items, place)
        elif _type_and_limits(key):
            raise InputError(f"{place}: {key} takes a value, not further keys.")
        else:
            yield _Entry(key, "", place)


def _settings(entries: Iterable[_Entry]) -> Settings:
    """Parses each entry by its key's type."""
    settings: Settings = {}
    places = {}
    for key, text, place in entries:
        type_and_limits = _type_and_limits(key)
        if type_and_limits is None:
            raise InputError(f"{place}: {_explain_unknown(key)}")
        if key in settings:
            raise InputError(f"{place}: {key} is set twice. Keep one.")
        try:
            settings[key] = values.parse(text, *type_and_limits)
        except ValueError as error:
            raise InputError(f"{place}: {key} {error}") from None
        places[key] = place
    for first, second in _EITHER_OR:
        given = [key for key in (first, second) if settings.get(key) is not None]
        if len(given) == 2:
            raise InputError(f"{places[second]}: set {first} or {second}, not both.")
        if given:
            settings = {first: None, second: None} | settings
    return settings


def _type_and_limits(key: str) -> tuple[Any, Mapping[str, Any]] | None:
    """The type and the limits of a key's value, or None for an unknown key."""
    if key in FIELDS:
        return FIELDS[key].type, FIELDS[key].metadata
    for section, field in OPEN_SECTIONS.items():
        if key.startswith(f"{section}.") and key != f"{section}.":
            _, value_type = get_args(field.type)
            return value_type, field.metadata
    return None


def _explain_unknown(key: str) -> str:
    if key in OPEN_SECTIONS:
        return f"{key} is a section. Set one of its keys, as in {key}.NAME=1."
    if key in _sections():
        example = next(known for known in FIELDS if known.startswith(f"{key}."))
        return f"{key} is a section. Set one of its keys, such as {example}."
    name = key.rpartition(".")[2]
    misplaced = [known for known in FIELDS if known.rpartition(".")[2] == name]
    nearest = suggestion(key, misplaced) or suggestion(key, [*FIELDS, *_sections()])
    if misplaced and not nearest:
        nearest = f' Did you mean "{misplaced[0]}"?'
    return f'unknown key "{key}".{nearest or " The keys are listed in docs/config.md."}'
