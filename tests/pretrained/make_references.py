"""Writes references/: what transformers, torchvision and the authors' criteria compute.

    python -m tests.pretrained.make_references SCRATCH DETR_CHECKOUT DFINE_CHECKOUT

Run it in a venv with torchvision, transformers, timm and scipy. SCRATCH keeps the generated models
as those libraries save them. The checkouts are of facebookresearch/detr and Peterande/D-FINE.
"""

import importlib
import json
import sys
import types
from argparse import Namespace
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file
from torchvision.models import detection
from torchvision.models.detection._utils import overwrite_eps

from tests.pretrained import generated
from tests.pretrained.generated import BATCHES, CLASSES, FOLDER, LAYERS, PAIRS, QUERIES

_B0 = {"stem_channels": [3, 16, 16], "stage_in_channels": [16, 64, 256, 512]}
_B0 |= {"stage_mid_channels": [16, 32, 64, 128], "stage_out_channels": [64, 256, 512, 1024]}
_B0 |= {"stage_num_blocks": [1, 1, 2, 1], "stage_numb_of_layers": [3] * 4}
_B0 |= {"use_learnable_affine_block": True}
_B2 = {"stem_channels": [3, 24, 32], "stage_in_channels": [32, 96, 384, 768]}
_B2 |= {"stage_mid_channels": [32, 64, 128, 256], "stage_out_channels": [96, 384, 768, 1536]}
_B2 |= {"stage_num_blocks": [1, 1, 3, 1], "stage_numb_of_layers": [4] * 4}
_B2 |= {"use_learnable_affine_block": True}
_B4 = {"stage_out_channels": [128, 512, 1024, 2048]}
_B5 = _B4 | {"stem_channels": [3, 32, 64], "stage_in_channels": [64, 128, 512, 1024]}
_B5 |= {"stage_mid_channels": [64, 128, 256, 512], "stage_num_blocks": [1, 2, 5, 2]}
_N = {"encoder_hidden_dim": 128, "d_model": 128, "encoder_ffn_dim": 512, "decoder_ffn_dim": 512}
_N |= {"decoder_in_channels": [128] * 2, "decoder_n_points": [6, 6], "num_feature_levels": 2}
_N |= {"feat_strides": [16, 32], "encode_proj_layers": [1], "decoder_layers": 3}
DFINES = {
    "dfine_n": (_B0, _N | {"hidden_expansion": 0.34, "depth_mult": 0.5}),
    "dfine_s": (_B0, {"decoder_layers": 3, "hidden_expansion": 0.5, "depth_mult": 0.34}),
    "dfine_m": (_B2, {"decoder_layers": 4, "depth_mult": 0.67}),
    "dfine_l": (_B4, {}),
    "dfine_x": (_B5, {"encoder_hidden_dim": 384, "encoder_ffn_dim": 2048}),
}
DFINES["dfine_x"][1]["decoder_in_channels"] = [384] * 3


def dfine_config(name):
    backbone, own = DFINES[name]
    maps, outputs = own.get("num_feature_levels", 3), backbone["stage_out_channels"]
    backbone = transformers.HGNetV2Config(
        **backbone, hidden_sizes=outputs, out_indices=[2, 3, 4][-maps:]
    )
    usual = {"decoder_n_points": [3, 6, 3], "encoder_in_channels": outputs[-maps:]}
    # Each layer has heads of its own.
    usual |= {"num_labels": 80, "tie_word_embeddings": False}
    return transformers.DFineConfig(backbone_config=backbone, **usual | own)


def save(name, layout, outputs):
    text = np.frombuffer(json.dumps(layout).encode(), np.uint8)
    np.savez_compressed(FOLDER / f"{name}.npz", layout=text, **outputs)


def as_input(size):
    return torch.tensor(generated.picture(*size)).permute(2, 0, 1) / 255


def dfine(name, scratch):
    folder = scratch / name
    transformers.DFineForObjectDetection(dfine_config(name)).save_pretrained(folder)
    saved = load_file(folder / "model.safetensors")
    # The published files have the heads under the decoder alone.
    shapes = {k: v.shape for k, v in saved.items() if k.startswith("model.")}
    layout = {"shapes": shapes, "spread": 8 if name == "dfine_x" else 4}
    layout["config"] = json.loads((folder / "config.json").read_text())
    values = generated.tensors(layout)
    values |= {k: v for k, v in saved.items() if k.endswith(("_scale", "_tracked")) and v.size != 1}
    values |= {k: values[f"model.decoder.{k}"] for k in saved if k not in shapes}
    generated.save_file(values, folder / "model.safetensors", {"format": "pt"})
    model = transformers.DFineForObjectDetection.from_pretrained(folder).eval()
    model.save_pretrained(folder)
    outputs = {}
    for shape, size in generated.DFINE_PICTURES.items():
        found = model(as_input(size)[None])
        outputs |= {
            f"{shape}/logits": found.logits[0, :, ::16],
            f"{shape}/boxes": found.pred_boxes[0],
        }
    save(name, layout, outputs)


def torchvision(name, scratch):
    build = getattr(detection, f"{name.replace('_', '')}_resnet50_fpn")
    model = build(weights=None, weights_backbone=None).eval()
    layout = {"shapes": {k: list(v.shape) for k, v in model.state_dict().items()}}
    model.load_state_dict({k: torch.tensor(v) for k, v in generated.tensors(layout).items()})
    overwrite_eps(model, 0.0)
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.eps = 1e-30
    # Two of the published files have the old format.
    is_zip = name == "retinanet"
    torch.save(model.state_dict(), scratch / f"{name}.pth", _use_new_zipfile_serialization=is_zip)
    outputs = {}
    for shape, size in generated.TORCHVISION_PICTURES.items():
        model.transform.min_size, model.transform.max_size = (min(size),), max(size)
        found = model([as_input(size)])[0]
        raw = torchvision_raw(model, size) | {f"found_{k}": v[:5] for k, v in found.items()}
        raw.pop("found_masks", None)
        outputs |= {f"{shape}/{key}": value for key, value in raw.items()}
    save(name, layout, outputs)


def torchvision_raw(model, size):
    """Every 29th anchor's outputs, and those of some regions. Class 7 stands for all."""
    images = model.transform([as_input(size)])[0]
    features = model.backbone(images.tensors)
    maps = list(features.values())
    if isinstance(model, detection.RetinaNet):
        head = model.head(maps)
        raw = {"logits": head["cls_logits"][0, :, 7], "deltas": head["bbox_regression"][0]}
        raw["anchors"] = model.anchor_generator(images, maps)[0]
        return {key: value[::29] for key, value in raw.items()}
    logits, deltas = detection.rpn.concat_box_prediction_layers(*model.rpn.head(maps))
    raw = {"logits": logits[:, 0], "deltas": deltas}
    raw["anchors"] = model.rpn.anchor_generator(images, maps)[0]
    raw = {key: value[::29] for key, value in raw.items()}
    heads, where = model.roi_heads, (features, [torch.tensor(generated.REGIONS)], [size])
    logits, deltas = heads.box_predictor(heads.box_head(heads.box_roi_pool(*where)))
    raw |= {"region_logits": logits, "region_deltas": deltas[:, 28:32]}
    if heads.has_mask():
        raw["masks"] = heads.mask_predictor(heads.mask_head(heads.mask_roi_pool(*where)))[:2, 7]
    return raw


def published():
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()
    found = model(((as_input((203, 301)) - mean) / deviation)[None])
    save("detr_r50", {}, {"logits": found.logits[0, :, [1, 90, 91]], "boxes": found.pred_boxes[0]})
    model = transformers.Dinov2Model.from_pretrained("facebook/dinov2-small").eval()
    pixels = ((as_input((96, 160)) - mean) / deviation)[None]
    shrunk = torch.nn.functional.interpolate(pixels, (84, 140), mode="bilinear")
    save("dinov2_small", {}, {"map": model(shrunk).last_hidden_state[0, 1:, ::16]})


def pickles():
    """Small files in both of torch.save's formats, with what training scripts add."""
    whole = torch.arange(24.0).reshape(4, 6)
    state = torch.nn.Linear(2, 1).state_dict()
    state.update(weight=whole.T, bias=torch.nn.Parameter(whole[1, 2:].half()), part=whole[2:, ::2])
    state.update(narrow=whole.bfloat16(), count=torch.tensor(7))
    saved = {"model": state, "epoch": 3, "args": Namespace(lr=0.1)}
    torch.save(saved, FOLDER / "zip.pth")
    torch.save(saved, FOLDER / "old.pth", _use_new_zipfile_serialization=False)
    torch.save(torch.nn.Linear(2, 1), FOLDER / "module.pth")


def case(counts, queries=QUERIES, seed=0):
    made = {k: torch.tensor(v) for k, v in generated.predictions(counts, queries, seed).items()}
    targets = [
        {"boxes": made["truth"][n, :count], "labels": made["labels"][n, :count].long()}
        for n, count in enumerate(counts)
    ]
    pairs = zip(made["logits"], made["boxes"], strict=True)
    return made, targets, [{"pred_logits": a, "pred_boxes": b} for a, b in pairs]


def summed(losses, kind_of):
    totals = Counter()
    for name, value in losses.items():
        totals[kind_of(name)] += value.item()
    return totals


def detr_losses(counts):
    from models.detr import SetCriterion
    from models.matcher import HungarianMatcher

    _, targets, outputs = case(counts)
    for each in outputs:
        each["pred_logits"] = torch.nn.functional.pad(each["pred_logits"], (0, 1))
    criterion = SetCriterion(CLASSES, HungarianMatcher(1, 5, 2), {}, 0.1, ["labels", "boxes"])
    losses = criterion(outputs[-1] | {"aux_outputs": outputs[:-1]}, targets)
    totals = summed(losses, lambda name: name.split("_")[1])
    return {"class": totals["ce"], "box": 5 * totals["bbox"], "giou": 2 * totals["giou"]}


def dfine_losses(counts):
    def layers(made, outputs):
        edges = made["edges"].flatten(-2)
        shared = {"ref_points": made["boxes"][1], "teacher_logits": made["logits"][-1]}
        shared["teacher_corners"] = edges[-1]
        return [outputs[2 + n] | shared | {"pred_corners": edges[n]} for n in range(LAYERS)]

    made, targets, outputs = case(counts)
    most, groups = max(counts), PAIRS // max(counts)
    noisy, _, noisy_outputs = case(counts, 2 * most * groups, seed=1)
    *earlier, last = layers(made, outputs)
    del last["teacher_corners"]
    positives = [
        (torch.arange(groups)[:, None] * 2 * most + torch.arange(n)).ravel() for n in counts
    ]
    last |= {"up": torch.tensor([0.5]), "reg_scale": torch.tensor([4.0]), "aux_outputs": earlier}
    last |= {"enc_aux_outputs": outputs[:1], "enc_meta": {"class_agnostic": False}}
    last |= {"pre_outputs": outputs[1], "dn_pre_outputs": noisy_outputs[1]}
    last |= {"dn_outputs": layers(noisy, noisy_outputs)}
    last |= {"dn_meta": {"dn_positive_idx": positives, "dn_num_group": groups}}
    matcher = importlib.import_module("src.zoo.dfine.matcher").HungarianMatcher(
        {"cost_class": 2, "cost_bbox": 5, "cost_giou": 2}, use_focal_loss=True
    )
    weights = {"loss_vfl": 1, "loss_bbox": 5, "loss_giou": 2, "loss_fgl": 0.15, "loss_ddf": 1.5}
    criterion = importlib.import_module("src.zoo.dfine.dfine_criterion").DFINECriterion(
        matcher, weights, ["vfl", "boxes", "local"], alpha=0.75, num_classes=CLASSES
    )
    ours = {"vfl": "class", "bbox": "box", "giou": "giou", "fgl": "edges", "ddf": "distillation"}
    return summed(
        criterion(last, targets), lambda x: "denoising " * ("_dn" in x) + ours[x.split("_")[1]]
    )


def import_only_the_criterion(checkout):
    """D-FINE's packages import its whole trainer, which the criterion does not need."""
    for name in ("src", "src.zoo", "src.zoo.dfine", "src.core", "src.misc", "src.misc.dist_utils"):
        module = sys.modules[name] = types.ModuleType(name)
        module.__path__ = [str(checkout / name.replace(".", "/"))]
        module.register = lambda: lambda each: each
        module.get_world_size, module.is_dist_available_and_initialized = lambda: 1, lambda: False


def main(scratch, detr_checkout, dfine_checkout):
    FOLDER.mkdir(exist_ok=True)
    sys.path.append(str(detr_checkout))
    import_only_the_criterion(dfine_checkout)
    # Between equally frequent matches, D-FINE's union leaves the choice to an unstable sort.
    torch.argsort = partial(torch.argsort, stable=True)
    losses = {
        name: {batch: compute(counts) for batch, counts in BATCHES.items()}
        for name, compute in (("detr", detr_losses), ("dfine", dfine_losses))
    }
    (FOLDER / "losses.json").write_text(json.dumps(losses, indent=1) + "\n")
    pickles()
    published()
    for name in DFINES:
        dfine(name, scratch)
    for name in ("retinanet", "faster_rcnn", "mask_rcnn"):
        torchvision(name, scratch)


if __name__ == "__main__":
    with torch.no_grad():
        main(*map(Path, sys.argv[1:]))
