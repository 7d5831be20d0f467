"""Reads a pipeline config as people save it, and refuses the models that we lack."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from hvd_detect.data.files.text_files import as_text, read_bytes
from hvd_detect.errors import InputError, suggestion

# What word processors and web pages make of plain characters.
_PLAIN = str.maketrans("\u201c\u201d\u201e\u2018\u2019\u00a0", '"""\'\' ')
_STRING_OR_COMMENT = re.compile(r"""("[^"\n]*"|'[^'\n]*')|#.*""")
# A sign in the text, the model's name, and the nearest shipped config.
_LACKING = [
    (r"\bdeepmac_mask_estimation\b", "DeepMAC", "mask_rcnn_r50_coco"),
    (r"\bcontext_config\b", "Context R-CNN", "faster_rcnn_resnet101"),
    (r"\bexperimental_model\b", "an experimental model", "retinanet_r50_coco"),
    (r"""["']ssd_\w*_mnasfpn["']""", "SSD with MnasFPN", "ssd_mobilenet_v2_fpnlite"),
    (r"""["']embedded_ssd""", "embedded SSD", "ssd_mobilenet_v2"),
]


@cache
def pipeline_type() -> Any:
    """The protobuf class of a pipeline config."""
    text = Path(__file__).with_name("pipeline.textproto").read_text()
    file = text_format.Parse(text, descriptor_pb2.FileDescriptorProto())
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(file.message_type[0].name))


def read_pipeline(path: Path, pipeline: Any = None, section: str = "") -> Any:
    """Reads a file into `pipeline`, or a new one. It may hold only one `section` of that."""
    text = as_text(read_bytes(path), path).translate(_PLAIN)
    text = _STRING_OR_COMMENT.sub(_without_backslashes, "\n".join(text.splitlines()))
    for sign, name, nearest in _LACKING:
        if re.search(sign, re.sub(r"""["'][^"'\n]*/[^"'\n]*["']""", "", text)):
            raise lacking_model(str(path), name, f"--config {nearest}")
    pipeline = pipeline_type()() if pipeline is None else pipeline
    try:
        # Merge lets a later value replace an earlier one, as the Object Detection API does.
        text_format.Merge(text, getattr(pipeline, section) if section else pipeline)
    except text_format.ParseError as error:
        place = f", line {error.GetLine()}" if error.GetLine() else ""
        raise InputError(f"{path}{place}: {_explain(str(error))}") from None
    return pipeline


def lacking_model(source: str, name: str, nearest: str) -> InputError:
    return InputError(
        f"{source} describes {name}, which hvd_detect does not have. The nearest is: {nearest}"
    )


def _without_backslashes(match: re.Match[str]) -> str:
    """In a Windows path, \\t and \\n are no escapes. A saved config has octal ones for letters."""
    string = match[1] or ""
    return re.sub(r"(\\[23][0-7]{2}){2,}|\\+", lambda x: x[0] if x[1] else "/", string)


def _explain(message: str) -> str:
    cause = re.sub(r"^\d+:\d+ : ('.*?': )?", "", message)[:200].rstrip(".")
    if unknown := re.search(r'type "(\w+)" has no field named "(.*?)"', message):
        known = pipeline_type().DESCRIPTOR.file.message_types_by_name[unknown[1]].fields_by_name
        fix = suggestion(unknown[2], known) or " Check its spelling, and the braces above it."
        return f'"{unknown[2][:60]}" is not a field of {unknown[1]}.{fix}'
    return f"{cause}. Correct it: a field is `name: value`, and text goes in plain quotes."
