"""Tells what a name or a path is, and opens it with its importer."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from hvd_detect.errors import InputError
from hvd_detect.runs import checkpoints
from hvd_detect.system import console
from hvd_detect.weights.downloads import ARCHIVES, unpacked
from hvd_detect.weights.pretrained.catalogue import PREFIX, fetch, original_of
from hvd_detect.weights.pretrained.coco import COCO, PEOPLE
from hvd_detect.weights.pretrained.portrait import OUR_FAULT, ImporterError, check_once
from hvd_detect.weights.pretrained.published import ConvertedModel, PretrainedSource
from hvd_detect.weights.pretrained.torchvision import convert_torchvision
from hvd_detect.weights.pretrained.transformers import WEIGHTS_FILES, convert_transformers
from hvd_detect.weights.pretrained.zoo import PIPELINE, PipelineReader, convert_zoo
from hvd_detect.weights.pytorch import PICKLED
from hvd_detect.weights.tensorflow.finding import latest_prefix, locate

_FLOAT = "fp32"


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
) -> PretrainedSource:
    """Converts a detector, and checks it if it was trained on COCO. This is rank 0's work.

    `averaged` overrules what a pipeline config says of averaged weights.
    """
    name = str(source)
    is_named = name.startswith(PREFIX)
    path = fetch(name) if is_named else _whole_model(source)
    original = name.removeprefix(PREFIX) if is_named else original_of(path)
    if is_zoo(path):
        if read_pipeline is None:
            raise InputError(
                f"{name} is of TensorFlow's zoo. Give it to train, as model.init_from."
            )
        folder = unpacked(path) if path.is_file() else path
        # Some archives hold a model in floating point beside a quantised one.
        folder = folder / _FLOAT if (folder / _FLOAT / PIPELINE).is_file() else folder
        if not (folder / PIPELINE).is_file():
            raise InputError(
                f"{name} holds no {PIPELINE}, so it does not say what model it is. Give it as "
                "model.init_from, with that model's --config."
            )
        # An archive may have been renamed, and a folder may have been trained in.
        if not is_named and (original is None or path.is_dir()):
            original = _original_of_zoo(folder)
        architecture = read_pipeline(folder / PIPELINE)
        if averaged is not None:
            architecture.settings["model.init_averaged"] = averaged
        importer = partial(convert_zoo, folder, architecture)
    elif path.is_dir():
        importer = partial(convert_transformers, path)
    else:
        importer = partial(convert_torchvision, path, is_published=original is not None)
    convert = partial(_explained, name, importer)
    converted = convert()
    if not is_named and converted.classes not in (COCO, PEOPLE):
        original = None
    # The arrays are not kept, since the result goes to every rank.
    published = PretrainedSource.of(name, lambda: converted)._replace(convert=convert)
    check_once(published, converted.arrays, original)
    return published


def is_copy(source: str | Path) -> bool:
    """Whether that path seems to hold one of the detectors that have a pretrained:NAME."""
    path = _whole_model(source)
    return path.exists() and original_of(path) is not None


def check_zoo_checkpoint(source: str, read_pipeline: PipelineReader | None) -> None:
    """Finds the checkpoint that starts a model of the user's own, and checks it if published."""
    if checkpoints.holds_checkpoint(Path(source).expanduser()):
        return
    prefix = Path(locate(source))
    folder = prefix.parents[1] if prefix.parent.name == "checkpoint" else prefix.parent
    if not (read_pipeline and is_zoo(folder) and _original_of_zoo(folder)):
        return
    try:
        open_published(folder, read_pipeline)
    except InputError as error:
        # People edit that pipeline config, and the run does not need it.
        console.warn(f"{source} cannot be tried on a portrait: {error}")


def _whole_model(source: str | Path) -> Path:
    """The path, or its folder where it names the weights of one of transformers' models."""
    path = Path(source).expanduser()
    if path.name in WEIGHTS_FILES and path.with_name("config.json").exists():
        return path.parent
    return path


def _original_of_zoo(folder: Path) -> str | None:
    """People train inside a published folder, which leaves further checkpoints in it."""
    prefixes = [*folder.glob("[!.]*.index"), *folder.glob("checkpoint/[!.]*.index")]
    if len(prefixes) > 1:
        return None
    return original_of(folder.parent if folder.name == _FLOAT else folder)


def _explained(name: str, convert: Callable[[], ConvertedModel]) -> ConvertedModel:
    try:
        return convert()
    except (KeyError, ValueError, IndexError) as error:
        cause = f"it has no tensor for {error}" if isinstance(error, KeyError) else error
        if name.startswith(PREFIX):
            raise ImporterError(f"{name} cannot be converted: {cause}.\n{OUR_FAULT}") from error
        raise InputError(
            f"{name} is a form of its model that we do not read: {cause}. Start from a "
            "pretrained:NAME instead."
        ) from error
