"""Names the folder of a run that is given no --output."""

import re
from pathlib import Path

from hvd_detect.config.loading import Settings


def default_output(settings: Settings, config: str | None) -> Path:
    """Returns runs/DATA-CONFIG. Without a config, a pretrained model's name takes its place."""
    first_dataset = settings.get("data.path") or "shapes"
    more_datasets = settings.get("data.more") or ()
    names = [_dataset_name(path) for path in (first_dataset, *more_datasets)]

    pretrained = re.fullmatch(r"pretrained:(\w+)", settings.get("model.init_from") or "")
    if config:
        names.append(Path(config).stem)
    elif pretrained:
        names.append(pretrained[1])

    without_wildcards = re.sub(r"[*?]", "", "-".join(names))
    return Path("runs", without_wildcards)


def _dataset_name(given: str) -> str:
    path = Path(given).expanduser().resolve()
    if path.is_file():
        # Many datasets have a train.json, and only their folders tell them apart.
        return f"{path.parent.name}-{path.stem}"
    if path.is_dir():
        return path.name
    return path.stem
