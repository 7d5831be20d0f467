"""The folder of a run that is given no --output."""

import re
from pathlib import Path

from hvd_detect.config.loading import Settings


def default_output(settings: Settings, config: str | None) -> Path:
    sources = [
        Path(path).expanduser().resolve()
        for path in (settings.get("data.path") or "shapes", *(settings.get("data.more") or ()))
    ]
    weights = re.fullmatch(r"pretrained:(\w+)", settings.get("model.init_from") or "")
    config = config or (weights[1] if weights else None)
    names = []
    for source in sources:
        # Many sets have a train.json; their folders tell them apart.
        folder = source.parent if source.is_file() else source
        names.append(folder.name if folder.is_dir() else folder.stem)
        if source.is_file():
            names.append(source.stem)
    if config:
        names.append(Path(config).stem)
    return Path("runs", re.sub(r"[*?]", "", "-".join(names)))
