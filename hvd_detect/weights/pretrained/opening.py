"""Tells what a name or a path is, and opens it with its importer."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from hvd_detect.errors import InputError
from hvd_detect.stored import checkpoints
from hvd_detect.weights.downloads import ARCHIVES, unpacked
from hvd_detect.weights.pretrained.catalogue import PREFIX, fetch
from hvd_detect.weights.pretrained.published import Converted, Published
from hvd_detect.weights.pretrained.torchvision import convert_torchvision
from hvd_detect.weights.pretrained.transformers import WEIGHTS_FILES, convert_transformers
from hvd_detect.weights.pretrained.zoo import PIPELINE, PipelineReader, convert_zoo
from hvd_detect.weights.torch_files import PICKLED
from hvd_detect.weights.zoo.finding import latest_prefix


def is_published(source: str | Path) -> bool:
    """Whether that is a whole detector of another library."""
    path = Path(source).expanduser()
    if str(source).startswith(PREFIX):
        return True
    if path.is_file():
        return path.suffix in (*PICKLED, ".safetensors") or is_zoo(path)
    # A checkpoint's folder may hold some config.json of the user's.
    has_checkpoint = checkpoints.holds_checkpoint(path) or latest_prefix(path)
    return is_zoo(path) or ((path / "config.json").is_file() and not has_checkpoint)


def is_zoo(source: str | Path) -> bool:
    """Whether that is the Object Detection API's folder or archive, by its path."""
    path = Path(source).expanduser()
    if path.is_file():
        return path.name.endswith(ARCHIVES)
    return (path / PIPELINE).is_file() and not checkpoints.holds_checkpoint(path)


def open_published(
    source: str | Path, read_pipeline: PipelineReader | None = None, averaged: bool | None = None
) -> Published:
    """`averaged` overrules what a pipeline config says of averaged weights."""
    name = str(source)
    path = fetch(name) if name.startswith(PREFIX) else Path(source).expanduser()
    if path.name in WEIGHTS_FILES and path.with_name("config.json").exists():
        path = path.parent
    convert = partial(convert_transformers if path.is_dir() else convert_torchvision, path)
    if is_zoo(path):
        if read_pipeline is None:
            raise InputError(
                f"{name} is of TensorFlow's zoo. Give it to train, as model.init_from."
            )
        folder = unpacked(path) if path.is_file() else path
        # Some archives hold a model in floating point beside a quantised one.
        folder = folder / "fp32" if (folder / "fp32" / PIPELINE).is_file() else folder
        if not (folder / PIPELINE).is_file():
            raise InputError(
                f"{name} holds no {PIPELINE}, so it does not say what model it is. Give it as "
                "model.init_from, with that model's --config."
            )
        architecture = read_pipeline(folder / PIPELINE)
        if averaged is not None:
            architecture.settings["model.init_averaged"] = averaged
        convert = partial(convert_zoo, folder, architecture)
    return Published.of(name, partial(_explained, name, convert))


def _explained(name: str, convert: Callable[[], Converted]) -> Converted:
    try:
        return convert()
    except (KeyError, ValueError, IndexError) as error:
        cause = f"it has no tensor for {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{name} is a form of its model that we do not read: {cause}. Start from a "
            "pretrained:NAME instead."
        ) from error
