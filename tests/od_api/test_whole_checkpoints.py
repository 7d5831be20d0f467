"""Whole checkpoints of TensorFlow 1 and 2, against what the Object Detection API computes."""

import gc
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format

from hvd_detect.config.keys import updated
from hvd_detect.config.loading import make_config
from hvd_detect.models.model import build_model
from hvd_detect.models.registry import resolve_model
from hvd_detect.od_api.pipeline import translate_pipeline
from hvd_detect.od_api.pipeline_file import read_pipeline
from hvd_detect.weights.tensorflow.importing import import_zoo
from tests.od_api.generated import (
    CASES,
    CLASSES,
    REFERENCES,
    REGIONS,
    edits,
    image,
    limit_objects,
    value_of,
)
from tests.od_api.pipelines import load
from tests.od_api.shared_files import OD_API, needs_od_api
from tests.od_api.test_zoo import Y_FIRST, in_their_order

pytestmark = [needs_od_api, pytest.mark.lengthy]


@pytest.fixture(autouse=True)
def _freed(tmp_path):
    """The largest of these take a gigabyte, in memory and on the disk."""
    yield
    shutil.rmtree(tmp_path)
    gc.collect()


def write_checkpoint(prefix, tensors):
    names, values = list(tensors), list(tensors.values())
    tf.raw_ops.SaveV2(
        prefix=str(prefix), tensor_names=names, shape_and_slices=[""] * len(names), tensors=values
    )
    return str(prefix)


def prepared(name, folder):
    case, expected = CASES[name], dict(np.load(REFERENCES / f"{name}.npz"))
    shapes = json.loads(expected.pop("shapes").item())
    tensors = {key: value_of(case, key, shape) for key, shape in shapes.items()}
    prefix = write_checkpoint(folder / "ckpt-0", tensors)
    pipeline = read_pipeline(OD_API / "pipelines" / f"{case.config}.config")
    text_format.Merge(edits(case), pipeline)
    given = {"model.init_from": prefix, "model.norm": "frozen"}
    settings = translate_pipeline(pipeline, name, given).settings | given
    ids = list(range(1, 1 + (90 if case.graph else CLASSES)))
    config = updated(make_config(settings).model, {"keypoints.labels": (0,)})
    model = build_model(resolve_model(config), len(ids))
    pixels = tf.constant(image(case.side)[None], tf.float32)
    return SimpleNamespace(**locals())


def of_ssd(model, pixels):
    logits, deltas, anchors = (in_their_order(x, model) for x in _first(model._forward(pixels)))
    if model.config.ssd.form != "efficientdet":
        # Its column for the background has no place in a sigmoid.
        logits = np.pad(logits, [(0, 0), (1, 0)], constant_values=np.nan)
    return {
        "anchors": anchors[:, Y_FIRST] / pixels.shape[1],
        "box_encodings": deltas[:, Y_FIRST],
        "class_predictions_with_background": logits,
    }


def _first(output):
    return output.logits[0], output.deltas[0], output.anchors


def of_two_stages(model, pixels):
    maps, first = model._first_stage(pixels)
    _, deltas, anchors = (in_their_order(x, model) for x in _first(first))
    boxes = tf.constant(REGIONS[None, :, Y_FIRST] * pixels.shape[1])
    logits, refinements = model._box_head._forward(maps, boxes)
    found = {
        "anchors": anchors[:, Y_FIRST].clip(0, pixels.shape[1]),
        "rpn_box_encodings": deltas[:, Y_FIRST],
        "class_predictions_with_background": np.roll(logits[0], 1, axis=1),
        "refined_box_encodings": refinements[0].numpy()[..., Y_FIRST],
    }
    if model._mask_head:
        labels = (tf.fill([1, len(REGIONS)], label) for label in range(CLASSES))
        found["masks"] = np.stack([model._mask_head.logits(maps, boxes, x)[0] for x in labels], 1)
    return found


def of_centernet(model, pixels, task):
    x, side = model._maps(pixels)[-1], pixels.shape[1]
    logits, sides, offsets = (each.numpy() for each in model._heads[-1](x))
    best = model.predict(pixels, tf.constant([[side, side]])).row(0)
    found = {"object_center": logits, "box/scale": sides[..., ::-1]}
    found |= {"box/offset": offsets[..., ::-1], "detection_scores": best.scores[:10]}
    found["detection_boxes"] = best.boxes[:10, Y_FIRST] / side
    for head in model._keypoint_heads[-1:]:
        found[f"{task}/keypoint/heatmap"] = head._logits(x)
        for name, layer in (("offset", head._offsets), ("regression", head._from_centre)):
            found[f"{task}/keypoint/{name}"] = np.reshape(layer(x), (-1, 2))[:, ::-1]
        found["detection_keypoints"] = best.keypoints[:10, :, 1::-1] / side
        found["detection_keypoint_scores"] = best.keypoints[:10, :, 2]
    return found


@pytest.mark.parametrize("name", CASES)
def test_nothing_is_left_over_and_the_raw_outputs_are_the_originals(name, tmp_path, capsys):
    case = prepared(name, tmp_path)
    model, expected = case.model, case.expected
    load(model, case.prefix, case.ids)
    printed = capsys.readouterr().out
    assert "no place for" not in printed and printed.endswith("starting fresh: nothing\n"), printed
    if model.config.type == "ssd":
        found = of_ssd(model, case.pixels)
    elif "centernet" in model.config.type:
        task = next((key.split("/")[0] for key in expected if "/keypoint/" in key), "")
        found = of_centernet(model, case.pixels, task)
    else:
        found = of_two_stages(model, case.pixels)
    errors = {}
    for key in found.keys() - ({"anchors"} if case.case.graph else set()):
        ours = np.asarray(found[key]) if "detection_" in key else limit_objects(found[key])
        errors[key] = float(np.nanmax(abs(ours - expected[key])))
        assert expected[key].std() > 1e-4, key
    print(errors)
    assert max(errors.values()) < 1e-3, errors


@pytest.mark.parametrize(
    ("name", "slot"),
    [
        ("published_mobilenet_v1", "{}/ExponentialMovingAverage"),
        ("efficientdet_d0", "{}/.OPTIMIZER_SLOT/optimizer/average/.ATTRIBUTES/VARIABLE_VALUE"),
    ],
)
def test_a_users_training_gives_its_averaged_weights_where_asked(name, slot, tmp_path):
    case = prepared(name, tmp_path)
    learnt = {k: v for k, v in case.tensors.items() if "moving_" not in k}
    slots = {slot.format(k.split("/.ATTRIBUTES")[0]): 2 * v for k, v in learnt.items()}
    prefix, arrays = write_checkpoint(tmp_path / "ckpt-9", case.tensors | slots), []
    for is_averaged in (False, True):
        case.model.config = updated(case.model.config, {"init_averaged": is_averaged})
        arrays.append(import_zoo(case.model, prefix, case.ids).arrays)
    kernels = [key for key in arrays[0] if key.endswith("/kernel")]
    assert any(key.startswith("head/classes") for key in kernels)
    for key in kernels:
        np.testing.assert_array_equal(arrays[1][key], 2 * arrays[0][key], key)
