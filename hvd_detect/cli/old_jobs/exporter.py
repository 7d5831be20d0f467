"""The flags of exporter_main_v2.py, as those of `export`."""

from collections.abc import Sequence
from pathlib import Path

from hvd_detect.errors import InputError
from hvd_detect.od_api.flags import LOGGING, split_flags

_TEXTS = (
    *("pipeline_config_path", "trained_checkpoint_dir", "output_directory", "input_type"),
    *("config_override", "side_input_shapes", "side_input_types", "side_input_names"),
)
_FLAGS = dict.fromkeys(_TEXTS, str) | {"use_side_inputs": bool} | LOGGING
_INPUTS = {"image_tensor": [], "encoded_image_string_tensor": ["--encoded-input"]}


def export_arguments(words: Sequence[str]) -> list[str]:
    flags, others = split_flags(words, _FLAGS)
    if not flags:
        return others
    kind = flags.get("input_type", "image_tensor")
    refusals = {
        "give both --trained_checkpoint_dir and --output_directory.": not (
            flags.get("trained_checkpoint_dir") and flags.get("output_directory")
        ),
        f"--input_type={kind} is not one that hvd_detect has. Use {' or '.join(_INPUTS)}.": (
            kind not in _INPUTS
        ),
        "--use_side_inputs: no model here has any. Leave it out.": flags.get("use_side_inputs"),
        "in place of --config_override, add settings such as model.detections.min_score=0.3": (
            flags.get("config_override")
        ),
    }
    for message, applies in refusals.items():
        if applies:
            raise InputError(message)
    output = f"--output={Path(flags['output_directory'], 'saved_model')}"
    return [
        flags["trained_checkpoint_dir"],
        "--format=saved_model",
        output,
        *_INPUTS[kind],
        *_post_processing(flags.get("pipeline_config_path")),
        *others,
    ]


def _post_processing(pipeline: str | None) -> list[str]:
    """People edit that section before they export. All else is in the run's own config."""
    if not pipeline:
        return []
    # These load protobuf and NumPy, which --help need not wait for.
    from hvd_detect.od_api.pipeline import translate_pipeline
    from hvd_detect.od_api.pipeline_file import read_pipeline

    settings = translate_pipeline(read_pipeline(Path(pipeline).expanduser()), pipeline, {}).settings
    keys = (f"model.detections.{name}" for name in ("limit", "min_score", "nms_iou"))
    return [f"{key}={settings[key]}" for key in keys]
