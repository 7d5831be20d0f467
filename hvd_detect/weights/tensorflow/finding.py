"""Finds a TensorFlow checkpoint from what people give for it. This needs no TensorFlow."""

import re
from pathlib import Path

from hvd_detect.errors import InputError
from hvd_detect.weights.downloads import ARCHIVES, unpacked

OFFER = "To start from ImageNet weights instead, add: model.init_from=none model.weights=auto"

_EXPORT = "model, made for serving. Give the checkpoint that it was exported from"
_KERAS = "a Keras file. A backbone's weights are given as model.weights"
_OTHER_FILES = {
    ".onnx": f"an ONNX {_EXPORT}",
    ".tflite": f"a LiteRT {_EXPORT}",
    ".pb": f"a frozen {_EXPORT}",
    ".h5": _KERAS,
    ".keras": _KERAS,
    ".weights": "Darknet's, which we do not read",
    ".pkl": "a pickle, such as detectron2's, which we do not read",
    ".zip": "a zip archive. Unpack it, and give the folder",
}
_SUFFIX = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")


def locate(source: str) -> str:
    """The checkpoint's prefix. People also give one of its files, or the folder around it."""
    if "://" in source:
        return _SUFFIX.sub("", source)
    path = Path(_SUFFIX.sub("", source)).expanduser()
    if path.is_file() and path.name.endswith(ARCHIVES):
        path = unpacked(path)
        # TF-slim's archives hold that one file.
        path = next((x for x in path.glob("*.ckpt") if x.is_file()), path)
    if path.is_file() and (kind := _OTHER_FILES.get(path.suffix.lower())):
        raise InputError(f"{source} is {kind}.\n{OFFER}")
    # TF-slim's older checkpoints are one file.
    if path.is_file() or path.with_name(f"{path.name}.index").is_file():
        return str(path)
    if prefix := latest_prefix(path) or latest_prefix(path / "checkpoint"):
        return prefix
    problem = "holds no checkpoint" if path.exists() else "does not exist"
    beside = f" Did you mean {near}?" if (near := latest_prefix(path.parent)) else ""
    raise InputError(
        f"{source} {problem}.{beside} Give a folder that train wrote to (its --output), or the "
        f"prefix of a TensorFlow checkpoint, such as checkpoint/ckpt-0.\n{OFFER}"
    )


def latest_prefix(folder: Path) -> str | None:
    """The prefix with the highest number. A `checkpoint` file often has another machine's paths."""
    prefixes = [str(file.with_suffix("")) for file in sorted(folder.glob("[!.]*.index"))]
    return max(prefixes, key=lambda x: int(re.findall(r"(\d*)$", x)[0] or 0), default=None)
