"""The choices that decide how a dataset's files are read."""

from typing import NamedTuple

from hvd_detect.config.schema import DataConfig


class ReadOptions(NamedTuple):
    # As the keys of these names under `data`.
    label_map: str | None = None
    format: str = "auto"
    exif: str = "auto"
    yolo_points: str = "auto"
    # A classifier takes a folder for each class as such, though label files lie in it.
    wants_classes: bool = False
    keypoints: bool = False  # as data.keypoints

    @staticmethod
    def of(config: DataConfig, wants_classes: bool = False) -> "ReadOptions":
        keys = config.label_map, config.format, config.exif, config.yolo_points
        return ReadOptions(*keys, wants_classes, config.keypoints)


USUAL = ReadOptions()
# What a command that only reads data takes.
READING_KEYS = tuple(
    f"data.{key}" for key in ("label_map", "format", "exif", "yolo_points", "crowds", "keypoints")
)


def reading_settings(config: DataConfig) -> list[str]:
    """Those that are set, as a command line gives them."""
    names = (key.removeprefix("data.") for key in READING_KEYS)
    changed = (name for name in names if getattr(config, name) != getattr(DataConfig(), name))
    return [f"data.{name}={getattr(config, name)}" for name in changed]
