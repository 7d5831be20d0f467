"""Imports DETR and D-FINE from a folder that the transformers library wrote."""

import json
import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hvd_detect.errors import InputError
from hvd_detect.models.backbones.hgnet import FIRST_LIGHT_LEVEL, HGNETS
from hvd_detect.weights.pretrained.coco import COCO, LAST_ID
from hvd_detect.weights.pretrained.source import ConvertedModel
from hvd_detect.weights.pytorch import (
    RESNET_RULES,
    Rules,
    count_layers,
    read_tensors,
    renamed,
    resnet_settings,
    take_outputs,
)
from hvd_detect.weights.weights import Arrays

WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")
_PROCESSOR = "preprocessor_config.json"
# What an image processor has unless its file says otherwise.
_PROCESSOR_DEFAULTS = {
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "image_mean": (0.485, 0.456, 0.406),
    "image_std": (0.229, 0.224, 0.225),
}

# Releases of the library differ in the names of the projections and of the MLP.
_TRANSFORMER_RULES: Rules = [
    (r"^model\.", ""),
    (r"\.q_proj$", ".query"),
    (r"\.k_proj$", ".key"),
    (r"\.v_proj$", ".value"),
    (r"\.(out|o)_proj$", ".output"),
    (r"self_attn_layer_norm", "attention_norm"),
    (r"self_attn", "attention"),
    (r"final_layer_norm", "mlp_norm"),
    (r"(?:mlp\.)?fc(\d)$", r"mlp.dense\1"),
    (r"^(encoder|decoder)\.layers\.", r"\1.layer"),
    *((rf"^(?!backbone)(.*)\.layers\.{n}$", rf"\1.dense{n + 1}") for n in range(3)),
]
_DETR_RULES: Rules = [
    *_TRANSFORMER_RULES,
    (r"^backbone\.(conv_encoder\.)?model", "backbone"),
    # These four are for the library's own ResNet, which may stand in place of timm's.
    (r"\.(convolution|normalization)$", ""),
    (r"embedder\.embedder", "stem"),
    *((rf"encoder\.stages\.{n}\.layers\.", f"stage{n + 1}.block") for n in range(4)),
    *((rf"\.layer\.{n}$", f".conv{n + 1}") for n in range(3)),
    *RESNET_RULES,
    (r"encoder_attn_layer_norm", "cross_norm"),
    (r"encoder_attn", "cross_attention"),
    (r"^input_projection", "projection"),
    (r"^query_position_embeddings", "decoder.queries"),
    (r"^decoder\.layernorm", "decoder.norm"),
    (r"^class_labels_classifier", "head.classes"),
    (r"^bbox_predictor", "head.boxes"),
]
_DFINE_RULES: Rules = [
    *_TRANSFORMER_RULES,
    (r"^backbone\.model\.embedder\.stem", "backbone.stem.conv"),
    *((rf"^backbone\.model\.encoder\.stages\.{n}", f"backbone.stage{n + 1}") for n in range(4)),
    (r"\.(convolution|normalization)$", ""),
    (r"\.lab$", ".affine"),
    (r"\.downsample$", ".halving"),
    (r"\.(block|layer)s\.(\d)\.layers\.", r".\1\2.layer"),
    (r"\.blocks\.(\d)\.aggregation\.", r".block\1.merge"),
    (r"^encoder\.(encoder|aifi)\.0\.layers\.0", "neck.transformer"),
    (r"^(encoder\..*)\.(conv|norm)$", r"\1"),
    (r"^encoder_input_proj\.(\d)\.\d", r"neck.input\1"),
    (r"^decoder_input_proj\.(\d)\.\d", r"neck.output\1"),
    (r"^encoder\.lateral_convs\.", "neck.lateral"),
    (r"^encoder\.fpn_blocks\.", "neck.top_down"),
    (r"^encoder\.downsample_convs\.", "neck.halving"),
    (r"^encoder\.pan_blocks\.", "neck.bottom_up"),
    (r"csp_rep", "stage"),
    (r"bottlenecks\.", "block"),
    (r"^enc_output\.0", "selection.dense"),
    (r"^enc_output\.1", "selection.norm"),
    (r"^enc_score_head", "selection.classes"),
    (r"^enc_bbox_head", "selection.boxes"),
    (r"^denoising_class_embed", "denoising"),
    (r"query_pos_head", "positions"),
    (r"pre_bbox_head", "first_boxes"),
    (r"encoder_attn\.sampling_offsets", "sampling.offsets"),
    (r"encoder_attn\.attention_weights", "sampling.shares"),
    (r"gateway\.gate", "gate"),
    (r"gateway\.norm", "gate_norm"),
    (r"^(?:decoder\.)?class_embed\.(\d+)", r"decoder.layer\1.classes"),
    (r"^(?:decoder\.)?bbox_embed\.(\d+)", r"decoder.layer\1.edges"),
    (r"^decoder\.lqe_layers\.(\d+)\.reg_conf", r"decoder.layer\1.quality"),
]
# The library's choices that no tensor shows, with the one value of each that we can build.
_DETR_CHOICES = {
    "dilation": False,
    "position_embedding_type": "sine",
    "activation_function": "relu",
}
_DFINE_CHOICES = {
    "decoder_method": "default",
    "normalize_before": False,
    "eval_size": None,
    "activation_function": "silu",
    "encoder_activation_function": "gelu",
    "decoder_activation_function": "relu",
    "decoder_offset_scale": 0.5,
    "eval_idx": -1,
    "positional_encoding_temperature": 10000,
    "layer_norm_eps": 1e-5,
    "batch_norm_eps": 1e-5,
}


class _ModelType(NamedTuple):
    """How one of the library's detectors is read."""

    convert: Callable[[Mapping[str, Any], Arrays], ConvertedModel]
    rules: Rules
    choices: Mapping[str, object]
    normalises: bool  # whether its usual image processor subtracts a mean


def convert_transformers(folder: Path) -> ConvertedModel:
    config = _read_json(folder / "config.json")
    model_type = _model_type(folder, config)
    for key, supported in model_type.choices.items():
        if config.get(key, supported) != supported:
            raise InputError(
                f"{folder / 'config.json'} has {key}={config[key]}, and we read only {supported}. "
                "Start from another model."
            )
    tensors = _without_idle_heads(read_tensors(_weights_file(folder)))
    converted = model_type.convert(config, renamed(tensors, model_type.rules))

    processor = _read_json(folder / _PROCESSOR) if (folder / _PROCESSOR).exists() else {}
    settings = {
        "model.detections.min_score": 0.0,
        **converted.settings,
        **_size_settings(processor),
        **_pixel_settings(processor, usually_normalises=model_type.normalises),
    }
    return converted._replace(settings=settings)


def _model_type(folder: Path, config: Mapping[str, Any]) -> _ModelType:
    name = config.get("model_type")
    if name == "detr":
        return _ModelType(_detr, _DETR_RULES, _DETR_CHOICES, normalises=True)
    if name == "d_fine":
        return _ModelType(_dfine, _DFINE_RULES, _DFINE_CHOICES, normalises=False)
    message = (
        f'{folder} is a model of the transformers library, of type "{name}". Of its detectors, '
        "we read DETR and D-FINE."
    )
    if name == "dinov2":
        message += f" As a backbone, give it as {shlex.quote(f'model.weights={folder}')}."
    raise InputError(message)


def _weights_file(folder: Path) -> Path:
    for name in WEIGHTS_FILES:
        if (folder / name).exists():
            return folder / name
    raise InputError(f"{folder} has a config.json, but no {WEIGHTS_FILES[0]}. Copy that in.")


def _without_idle_heads(tensors: Arrays) -> Arrays:
    """D-FINE's heads may be saved under the model and under its decoder, which runs its own."""
    return {name: x for name, x in tensors.items() if f"model.decoder.{name}" not in tensors}


def _detr(config: Mapping[str, Any], arrays: Arrays) -> ConvertedModel:
    # An embedding was transposed as if it were a dense layer's kernel.
    queries = arrays.pop("decoder/queries/kernel").T
    arrays["decoder/queries/embedding"] = queries
    class_count = len(arrays["head/classes/bias"]) - 1
    classes, columns = _classes(config, class_count)
    # The background's column comes after the classes'.
    take_outputs(arrays, "head/classes", [*columns, class_count])

    detr = {
        **_decoder_settings(config, arrays),
        "queries": len(queries),
        "encoder_layers": count_layers(arrays, "encoder/layer"),
    }
    settings = {
        "model.type": "detr",
        "data.size": 1333,
        "data.short_side": 800,
        **resnet_settings(arrays),
        **{f"model.detr.{key}": value for key, value in detr.items()},
    }
    return ConvertedModel(settings, classes, arrays)


def _dfine(config: Mapping[str, Any], arrays: Arrays) -> ConvertedModel:
    if config.get("tie_word_embeddings", True):
        _untie_heads(arrays)
    classes, columns = _classes(config, len(arrays["selection/classes/bias"]))
    arrays["denoising/embedding"] = arrays.pop("denoising/kernel")[:, columns]
    class_layers = [name.removesuffix("/bias") for name in arrays if name.endswith("/classes/bias")]
    for layer in class_layers:
        take_outputs(arrays, layer, columns)

    maps = count_layers(arrays, "neck/input")
    points = config.get("decoder_n_points", 4)
    dfine = {
        **_decoder_settings(config, arrays),
        # The tensor decides: config.json need not have the value that the model was trained with.
        "spread": abs(arrays.pop("decoder/reg_scale").item()),
        "queries": config.get("num_queries", 300),
        "points": tuple(points) if isinstance(points, list) else (points,) * maps,
        "bins": len(arrays["decoder/layer0/edges/dense3/bias"]) // 4,
        "neck_mlp_width": len(arrays["neck/transformer/mlp/dense1/bias"]),
        "fusion_width": len(arrays["neck/top_down0/conv2/bias"]),
        "fusion_blocks": count_layers(arrays, "neck/top_down0/stage1/block"),
    }
    if arrays.pop("decoder/up").item() != 0.5:
        raise ValueError("its bins have another reach than 0.5")
    settings = {
        **{f"model.dfine.{key}": value for key, value in dfine.items()},
        "model.type": "dfine",
        "model.backbone": _hgnet_name(arrays),
        "model.frozen_stages": 0,
        "model.pyramid.channels": len(arrays["neck/input0/bias"]),
        "model.pyramid.min_level": 6 - maps,  # its maps end at level 5
        "data.size": 640,
        "data.stretch": True,
    }
    return ConvertedModel(settings, classes, arrays)


def _untie_heads(arrays: Arrays) -> None:
    """Gives each decoder layer a copy of a head that transformers has tied, and so saved once."""
    layers = count_layers(arrays, "decoder/layer")
    for head in ("classes", "edges"):
        pattern = re.compile(rf"decoder/layer(?P<layer>\d+)/(?P<tensor>{head}/.*)")
        saved = [match for match in map(pattern.fullmatch, arrays) if match]
        is_tied = len({match["layer"] for match in saved}) == 1
        if not is_tied:
            continue
        for match in saved:
            for layer in range(layers):
                arrays[f"decoder/layer{layer}/{match['tensor']}"] = arrays[match.string]


def _decoder_settings(config: Mapping[str, Any], arrays: Arrays) -> dict[str, Any]:
    heads = config.get("decoder_attention_heads", 8)
    if config.get("encoder_attention_heads", 8) != heads:
        raise ValueError("its encoder and its decoder differ in their number of heads")
    width, mlp_width = arrays["decoder/layer0/mlp/dense1/kernel"].shape
    layers = count_layers(arrays, "decoder/layer")
    return {"width": width, "heads": heads, "mlp_width": mlp_width, "decoder_layers": layers}


def _hgnet_name(arrays: Arrays) -> str:
    """Tells which size of HGNetv2 the arrays hold, by the channels within its blocks."""
    inner = []
    for level in (2, 3, 4, 5):
        first_layer = f"backbone/stage{level - 1}/block0/layer0"
        if level >= FIRST_LIGHT_LEVEL:
            first_layer += "/conv1"
        inner.append(len(arrays[f"{first_layer}/bias"]))
    for name, size in HGNETS.items():
        if size.inner == tuple(inner):
            return name
    raise ValueError(f"its backbone is none of {', '.join(HGNETS)}")


def _classes(config: Mapping[str, Any], count: int) -> tuple[dict[int, str], list[int]]:
    """Returns the classes by their ids, and which of the model's `count` columns each has."""
    labels = config.get("id2label", {})
    names = [str(labels.get(str(column), f"LABEL_{column}")) for column in range(count)]
    if count in (len(COCO), LAST_ID + 1):
        columns = list(range(count)) if count == len(COCO) else list(COCO)
        # Models of COCO spell a few classes as Pascal VOC does, so most names agreeing will do.
        pairs = zip(columns, COCO.values(), strict=True)
        agreeing = sum(names[column] == name for column, name in pairs)
        if agreeing > 0.9 * len(COCO):
            return COCO, columns
    # Roboflow's exports give an unused first class the name of a later one, so the last counts.
    column_of = {name: column for column, name in enumerate(names) if name != "N/A"}
    columns = sorted(column_of.values())
    return {column: names[column] for column in columns}, columns


def _pixel_settings(processor: Mapping[str, Any], usually_normalises: bool) -> dict[str, object]:
    """Returns settings only if the processor prepares pixels otherwise than the usual one."""
    usual = _PROCESSOR_DEFAULTS | {"do_normalize": usually_normalises}
    given = {key: value for key, value in processor.items() if value is not None}
    mean, deviation = _mean_and_deviation(usual | given)
    if np.allclose((mean, deviation), _mean_and_deviation(usual)):
        return {}
    return {"model.pixel_mean": mean, "model.pixel_deviation": deviation}


def _mean_and_deviation(processor: Mapping[str, Any]) -> tuple[tuple[float, ...], ...]:
    """Returns what the processor subtracts from each channel of 0 to 255, and then divides by."""
    factor = float(processor["rescale_factor"]) if processor["do_rescale"] else 1.0

    def in_pixel_values(value: Any) -> tuple[float, ...]:
        by_channel = np.broadcast_to(np.array(value, float), 3)
        return tuple((by_channel / factor).round(4).tolist())

    if processor["do_normalize"]:
        return in_pixel_values(processor["image_mean"]), in_pixel_values(processor["image_std"])
    return in_pixel_values(0), in_pixel_values(1)


def _size_settings(processor: Mapping[str, Any]) -> dict[str, object]:
    """Returns the size of images that a fine-tuned model was saved with, if it says."""
    match processor.get("size"):
        case {"height": int(height), "width": int(width)}:
            return {"data.size": width, "data.short_side": height, "data.stretch": True}
        case {"shortest_edge": int(short), "longest_edge": int(long)}:
            return {"data.size": long, "data.short_side": short, "data.stretch": False}
        case {"max_height": int(height), "max_width": int(width)}:
            return {"data.size": max(height, width), "data.short_side": None, "data.stretch": False}
    return {}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path} is no JSON object: {error}. Fetch or save it anew.") from error
