"""Imports DETR and D-FINE from a folder that the transformers library wrote."""

import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hvd_detect.errors import InputError
from hvd_detect.models.backbones.hgnet_sizes import HGNETS
from hvd_detect.weights.pretrained.coco import COCO, LAST_ID
from hvd_detect.weights.pretrained.published import ConvertedModel
from hvd_detect.weights.pytorch import (
    RESNET,
    Arrays,
    Rules,
    count_of,
    read_tensors,
    renamed,
    resnet_settings,
    take_outputs,
)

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
_TRANSFORMER: Rules = [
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
_DETR: Rules = [
    *_TRANSFORMER,
    (r"^backbone\.(conv_encoder\.)?model", "backbone"),
    # The library's own ResNet, in place of timm's.
    (r"\.(convolution|normalization)$", ""),
    (r"embedder\.embedder", "stem"),
    *((rf"encoder\.stages\.{n}\.layers\.", f"stage{n + 1}.block") for n in range(4)),
    *((rf"\.layer\.{n}$", f".conv{n + 1}") for n in range(3)),
    *RESNET,
    (r"encoder_attn_layer_norm", "cross_norm"),
    (r"encoder_attn", "cross_attention"),
    (r"^input_projection", "projection"),
    (r"^query_position_embeddings", "decoder.queries"),
    (r"^decoder\.layernorm", "decoder.norm"),
    (r"^class_labels_classifier", "head.classes"),
    (r"^bbox_predictor", "head.boxes"),
]
_DFINE: Rules = [
    *_TRANSFORMER,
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
# The library's choices that no tensor shows, with the one value of each that we have.
_DETR_CHOICES = {
    "dilation": False,
    "position_embedding_type": "sine",
    "activation_function": "relu",
}
_DFINE_CHOICES = {"decoder_method": "default", "normalize_before": False, "eval_size": None}
_DFINE_CHOICES |= {"activation_function": "silu", "encoder_activation_function": "gelu"}
_DFINE_CHOICES |= {"decoder_activation_function": "relu", "decoder_offset_scale": 0.5}
_DFINE_CHOICES |= {"eval_idx": -1, "positional_encoding_temperature": 10000}
_DFINE_CHOICES |= {"layer_norm_eps": 1e-5, "batch_norm_eps": 1e-5}


def convert_transformers(folder: Path) -> ConvertedModel:
    config = _read_json(folder / "config.json")
    kind = config.get("model_type")
    converters = {"detr": (_detr, _DETR, _DETR_CHOICES), "d_fine": (_dfine, _DFINE, _DFINE_CHOICES)}
    if kind not in converters:
        use = (
            f" As a backbone, give it as {shlex.quote(f'model.weights={folder}')}."
            if kind == "dinov2"
            else ""
        )
        raise InputError(
            f'{folder} is a model of the transformers library, of type "{kind}". Of its detectors, '
            f"we read DETR and D-FINE.{use}"
        )
    convert, rules, choices = converters[kind]
    for key, only in choices.items():
        if config.get(key, only) != only:
            raise InputError(
                f"{folder / 'config.json'} has {key}={config[key]}, and we read only {only}. "
                "Start from another model."
            )
    file = next((folder / x for x in WEIGHTS_FILES if (folder / x).exists()), None)
    if file is None:
        raise InputError(f"{folder} has a config.json, but no {WEIGHTS_FILES[0]}. Copy that in.")
    arrays = renamed(_without_idle_heads(read_tensors(file)), rules)
    settings, classes, arrays = convert(config, arrays)
    processor = _read_json(folder / _PROCESSOR) if (folder / _PROCESSOR).exists() else {}
    of_images = _image_size(processor) | _pixels(processor, usually_normalises=kind == "detr")
    return ConvertedModel(
        {"model.detections.min_score": 0.0, **settings, **of_images}, classes, arrays
    )


def _without_idle_heads(tensors: Arrays) -> Arrays:
    """D-FINE's heads may be saved under the model and under its decoder, which runs its own."""
    return {name: x for name, x in tensors.items() if f"model.decoder.{name}" not in tensors}


def _detr(config: Mapping[str, Any], arrays: Arrays) -> ConvertedModel:
    queries = arrays["decoder/queries/embedding"] = arrays.pop("decoder/queries/kernel").T
    background = len(arrays["head/classes/bias"]) - 1
    classes, columns = _classes(config, background)
    take_outputs(arrays, "head/classes", [*columns, background])
    detr = _decoder_settings(config, arrays) | {"queries": len(queries)}
    detr["encoder_layers"] = count_of(arrays, "encoder/layer")
    settings = {"model.type": "detr", "data.size": 1333, "data.short_side": 800}
    settings |= resnet_settings(arrays) | {f"model.detr.{key}": x for key, x in detr.items()}
    return ConvertedModel(settings, classes, arrays)


def _dfine(config: Mapping[str, Any], arrays: Arrays) -> ConvertedModel:
    if config.get("tie_word_embeddings", True):
        _untie_heads(arrays)
    classes, columns = _classes(config, len(arrays["selection/classes/bias"]))
    arrays["denoising/embedding"] = arrays.pop("denoising/kernel")[:, columns]
    for name in [name for name in arrays if name.endswith("/classes/bias")]:
        take_outputs(arrays, name.removesuffix("/bias"), columns)
    dfine, maps = _decoder_settings(config, arrays), count_of(arrays, "neck/input")
    points, bins = config.get("decoder_n_points", 4), arrays["decoder/layer0/edges/dense3/bias"]
    # The tensor counts: config.json need not have the value that the model was trained with.
    dfine["spread"] = abs(arrays.pop("decoder/reg_scale").item())
    if arrays.pop("decoder/up").item() != 0.5:
        raise ValueError("its bins have another reach than 0.5")
    dfine |= {
        "queries": config.get("num_queries", 300),
        "points": tuple(points) if isinstance(points, list) else (points,) * maps,
        "bins": len(bins) // 4,
        "neck_mlp_width": len(arrays["neck/transformer/mlp/dense1/bias"]),
        "fusion_width": len(arrays["neck/top_down0/conv2/bias"]),
        "fusion_blocks": count_of(arrays, "neck/top_down0/stage1/block"),
    }
    settings = {f"model.dfine.{key}": value for key, value in dfine.items()} | {
        "model.type": "dfine",
        "model.backbone": _hgnet(arrays),
        "model.frozen_stages": 0,
        "model.pyramid.channels": len(arrays["neck/input0/bias"]),
        "model.pyramid.min_level": 6 - maps,
        "data.size": 640,
        "data.stretch": True,
    }
    return ConvertedModel(settings, classes, arrays)


def _untie_heads(arrays: Arrays) -> None:
    """Gives each decoder layer a copy of a head that transformers has tied, and so saved once."""
    layers = count_of(arrays, "decoder/layer")
    for head in ("classes", "edges"):
        pattern = re.compile(rf"decoder/layer(\d+)/({head}/.*)")
        saved = [found for name in arrays if (found := pattern.fullmatch(name))]
        if len({found[1] for found in saved}) != 1:
            continue
        for found in saved:
            for layer in range(layers):
                arrays[f"decoder/layer{layer}/{found[2]}"] = arrays[found[0]]


def _decoder_settings(config: Mapping[str, Any], arrays: Arrays) -> dict[str, Any]:
    heads = config.get("decoder_attention_heads", 8)
    if config.get("encoder_attention_heads", 8) != heads:
        raise ValueError("its encoder and its decoder differ in their number of heads")
    width, mlp_width = arrays["decoder/layer0/mlp/dense1/kernel"].shape
    layers = count_of(arrays, "decoder/layer")
    return {"width": width, "heads": heads, "mlp_width": mlp_width, "decoder_layers": layers}


def _hgnet(arrays: Arrays) -> str:
    ends = (f"backbone/stage{n}/block0/layer0/{'conv1/' * (n > 2)}bias" for n in range(1, 5))
    inner = tuple(len(arrays[name]) for name in ends)
    if name := next((name for name, size in HGNETS.items() if size.inner == inner), None):
        return name
    raise ValueError(f"its backbone is none of {', '.join(HGNETS)}")


def _classes(config: Mapping[str, Any], count: int) -> tuple[dict[int, str], list[int]]:
    """The classes by their ids, and the column of each."""
    names = [str(config.get("id2label", {}).get(str(n), f"LABEL_{n}")) for n in range(count)]
    # Models of COCO spell a few classes as Pascal VOC does, or name the ids that it never used.
    columns = {LAST_ID + 1: list(COCO), len(COCO): list(range(count))}.get(count, [])
    if sum(names[n] == x for n, x in zip(columns, COCO.values(), strict=False)) > 0.9 * len(COCO):
        return COCO, columns
    columns = [n for n, name in enumerate(names) if name != "N/A"]
    # Roboflow's exports give an unused first class the name of a later one.
    columns = sorted({names[n]: n for n in columns}.values())
    return {n: names[n] for n in columns}, columns


def _pixels(processor: Mapping[str, Any], usually_normalises: bool) -> dict[str, object]:
    """The settings for a processor that prepares pixels otherwise than the model's usual one."""
    usual = _PROCESSOR_DEFAULTS | {"do_normalize": usually_normalises}
    given = {key: value for key, value in processor.items() if value is not None}
    mean, deviation = _mean_and_deviation(usual | given)
    if np.allclose((mean, deviation), _mean_and_deviation(usual)):
        return {}
    return {"model.pixel_mean": mean, "model.pixel_deviation": deviation}


def _mean_and_deviation(processor: Mapping[str, Any]) -> tuple[tuple[float, ...], ...]:
    """What the processor subtracts from each channel of 0 to 255, and what it then divides by."""
    factor = processor["rescale_factor"] if processor["do_rescale"] else 1
    values = (0, 1)
    if processor["do_normalize"]:
        values = processor["image_mean"], processor["image_std"]
    by_channel = (np.broadcast_to(np.array(each, float), 3) for each in values)
    return tuple(tuple((each / float(factor)).round(4).tolist()) for each in by_channel)


def _image_size(processor: Mapping[str, Any]) -> dict[str, object]:
    """The size that a fine-tuned model was saved with, where it says."""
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
