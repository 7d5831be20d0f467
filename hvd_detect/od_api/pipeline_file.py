"""Reads a pipeline config as people save it, and refuses the models that we lack."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from hvd_detect.data.files.text_files import as_text, read_bytes
from hvd_detect.errors import InputError, suggestion

# Word processors and web pages put in curly quotes and no-break spaces.
_PLAIN_CHARACTERS = str.maketrans(
    {"\u201c": '"', "\u201d": '"', "\u201e": '"', "\u2018": "'", "\u2019": "'", "\u00a0": " "}
)
_STRING_OR_COMMENT = re.compile(r"""(?P<string>"[^"\n]*"|'[^'\n]*')|#.*""")
# A saved config spells each letter beyond ASCII as two or more octal escapes.
_LETTER_OR_BACKSLASHES = re.compile(r"(?P<letter>\\[23][0-7]{2}){2,}|\\+")
_QUOTED_PATH = re.compile(r"""["'][^"'\n]*/[^"'\n]*["']""")
# Each row has a pattern that shows a model that we lack, its name, and the nearest shipped config.
_LACKING_MODELS = [
    (r"\bdeepmac_mask_estimation\b", "DeepMAC", "mask_rcnn_r50_coco"),
    (r"\bcontext_config\b", "Context R-CNN", "faster_rcnn_resnet101"),
    (r"\bexperimental_model\b", "an experimental model", "retinanet_r50_coco"),
    (r"""["']ssd_\w*_mnasfpn["']""", "SSD with MnasFPN", "ssd_mobilenet_v2_fpnlite"),
    (r"""["']embedded_ssd""", "embedded SSD", "ssd_mobilenet_v2"),
]


@cache
def pipeline_type() -> Any:
    """Returns the protobuf class of a pipeline config."""
    text = Path(__file__).with_name("pipeline.textproto").read_text(encoding="utf-8")
    schema = text_format.Parse(text, descriptor_pb2.FileDescriptorProto())
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    outermost = schema.message_type[0]
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(outermost.name))


def read_pipeline(path: Path, pipeline: Any = None, section: str = "") -> Any:
    """Reads a file into the protobuf message `pipeline`, or into a new one, and returns that.

    If the file holds only one section of a pipeline, such as train_config, `section` names it.
    """
    text = _tidied(as_text(read_bytes(path), path))
    # A folder may be named after any model.
    without_paths = _QUOTED_PATH.sub("", text)
    for pattern, name, nearest in _LACKING_MODELS:
        if re.search(pattern, without_paths):
            raise lacking_model(str(path), name, f"--config {nearest}")
    if pipeline is None:
        pipeline = pipeline_type()()
    try:
        # Merge lets a later value replace an earlier one, as the Object Detection API does.
        text_format.Merge(text, getattr(pipeline, section) if section else pipeline)
    except text_format.ParseError as error:
        place = f", line {error.GetLine()}" if error.GetLine() else ""
        raise InputError(f"{path}{place}: {_explain_parse_error(str(error))}") from None
    return pipeline


def lacking_model(source: str, name: str, nearest: str) -> InputError:
    """Returns the error for a config that describes a model that we do not have."""
    return InputError(
        f"{source} describes {name}, which hvd_detect does not have. The nearest is: {nearest}"
    )


def _tidied(text: str) -> str:
    """Returns the text with plain quotes and line ends, forward slashes, and no comments."""

    def tidy(match: re.Match[str]) -> str:
        return _with_forward_slashes(match["string"]) if match["string"] else ""

    lines = text.translate(_PLAIN_CHARACTERS).splitlines()
    return _STRING_OR_COMMENT.sub(tidy, "\n".join(lines))


def _with_forward_slashes(string: str) -> str:
    r"""Keeps protobuf from taking the \t and \n of a Windows path for escapes."""
    return _LETTER_OR_BACKSLASHES.sub(lambda match: match[0] if match["letter"] else "/", string)


def _explain_parse_error(message: str) -> str:
    if unknown := re.search(r'type "(\w+)" has no field named "(.*?)"', message):
        section, field = unknown.groups()
        known = pipeline_type().DESCRIPTOR.file.message_types_by_name[section].fields_by_name
        fix = suggestion(field, known) or " Check its spelling, and the braces above it."
        return f'"{field[:60]}" is not a field of {section}.{fix}'
    # Protobuf's message starts with the line and the column, and may quote the whole line.
    cause = re.sub(r"^\d+:\d+ : ('.*?': )?", "", message)[:200].rstrip(".")
    return f"{cause}. Correct it: a field is `name: value`, and text goes in plain quotes."
