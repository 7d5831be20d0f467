"""Turns the flags of the Object Detection API's exporter_main_v2.py into those of `export`."""

from collections.abc import Sequence
from pathlib import Path

from hvd_detect.errors import InputError
from hvd_detect.od_api.flags import LOGGING, Flags, split_flags

_FLAGS: dict[str, type] = {
    "pipeline_config_path": str,
    "trained_checkpoint_dir": str,
    "output_directory": str,
    "input_type": str,
    "config_override": str,
    "use_side_inputs": bool,
    "side_input_shapes": str,
    "side_input_types": str,
    "side_input_names": str,
    **LOGGING,
}
# Our arguments for each --input_type.
_INPUT_TYPES = {"image_tensor": [], "encoded_image_string_tensor": ["--encoded-input"]}
_POST_PROCESSING_KEYS = (
    "model.detections.limit",
    "model.detections.min_score",
    "model.detections.nms_iou",
)


def export_arguments(words: Sequence[str]) -> list[str]:
    """Returns the command line of `export`, with any of the old flags replaced by ours."""
    flags, others = split_flags(words, _FLAGS)
    if not flags:
        return others
    input_type = flags.get("input_type", "image_tensor")
    _validate(flags, input_type)
    output = Path(flags["output_directory"], "saved_model")
    arguments = [flags["trained_checkpoint_dir"], "--format=saved_model", f"--output={output}"]
    arguments += _INPUT_TYPES[input_type]
    if flags.get("pipeline_config_path"):
        arguments += _post_processing(flags["pipeline_config_path"])
    return arguments + others


def _validate(flags: Flags, input_type: str) -> None:
    if not (flags.get("trained_checkpoint_dir") and flags.get("output_directory")):
        raise InputError("give both --trained_checkpoint_dir and --output_directory.")
    if input_type not in _INPUT_TYPES:
        known = " or ".join(_INPUT_TYPES)
        raise InputError(f"--input_type={input_type} is not one that hvd_detect has. Use {known}.")
    if flags.get("use_side_inputs"):
        raise InputError("--use_side_inputs: no model here has any. Leave it out.")
    if flags.get("config_override"):
        raise InputError(
            "in place of --config_override, add settings such as model.detections.min_score=0.3"
        )


def _post_processing(path: str) -> list[str]:
    """Returns the pipeline's post-processing as overrides, since people edit it before exporting.

    Everything else comes from the run's own config.
    """
    # These load protobuf and NumPy, which --help need not wait for.
    from hvd_detect.od_api.pipeline import translate_pipeline
    from hvd_detect.od_api.pipeline_file import read_pipeline

    job = translate_pipeline(read_pipeline(Path(path).expanduser()), path, overrides={})
    return [f"{key}={job.settings[key]}" for key in _POST_PROCESSING_KEYS]
