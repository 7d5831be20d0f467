"""The folder of a run that is given no --output."""

import re
from pathlib import Path

import yaml

from hvd_detect.config.loading import Settings


def default_output(settings: Settings, config: str | None) -> Path:
    sources = [
        Path(path).expanduser().resolve()
        for path in (settings.get("data.path") or "shapes", *(settings.get("data.more") or ()))
    ]
    weights = re.fullmatch(r"pretrained:(\w+)", settings.get("model.init_from") or "")
    config = config or (weights[1] if weights else None)
    whole, cut = (_folder(sources, config, keeps_dots) for keeps_dots in (True, False))
    # A folder's name was once cut at its last dot. A run that began so goes on where it is.
    return cut if not whole.exists() and _data_name(cut) == sources[0].name else whole


def _folder(sources: list[Path], config: str | None, keeps_dots: bool) -> Path:
    names = []
    for source in sources:
        # Many sets have a train.json; their folders tell them apart.
        folder = source.parent if source.is_file() else source
        names.append(folder.name if keeps_dots and folder.is_dir() else folder.stem)
        names += [source.stem] if source.is_file() else []
    names += [Path(config).stem] if config else []
    return Path("runs", re.sub(r"[*?]", "", "-".join(names)))


def _data_name(run: Path) -> str | None:
    try:
        return Path(yaml.safe_load((run / "config.yaml").read_bytes())["data"]["path"]).name
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        return None
