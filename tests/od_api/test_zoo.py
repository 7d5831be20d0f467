"""Our models on checkpoints of the zoo's layout, against the Object Detection API's outputs."""

from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from hvd_detect.data.loading.batching import LoadRequest, load_batches, unaugmented
from hvd_detect.errors import InputError
from hvd_detect.geometry.boxes import iou
from hvd_detect.geometry.matching import match
from hvd_detect.models.backbones.specs import backbone_of
from hvd_detect.models.model import build_model
from hvd_detect.models.registry import resolve_model
from hvd_detect.serving.signature import serving_function
from tests.od_api.pipelines import config_of, load, model_of
from tests.od_api.shared_files import OD_API, needs_od_api, write_zoo_checkpoint
from tests.sample_data import make_split

pytestmark = [needs_od_api, pytest.mark.lengthy]
NAMES = sorted(path.parent.name for path in OD_API.glob("zoo/*/expected.npz"))
IMAGE, IDS = OD_API / "zoo" / "image.png", list(range(1, 91))
Y_FIRST = [1, 0, 3, 2]


@pytest.fixture(scope="module", params=NAMES)
def zoo(request, tmp_path_factory):
    prefix = write_zoo_checkpoint(request.param, tmp_path_factory.mktemp("zoo"))
    pipeline = OD_API / "pipelines" / "tf2" / f"{request.param}.config"
    config = config_of(pipeline, {"model.init_from": prefix, "model.norm": "frozen"})
    load(model := build_model(resolve_model(config.model), len(IDS)), prefix, IDS)
    expected = np.load(OD_API / "zoo" / request.param / "expected.npz")
    size, sides = Image.open(IMAGE).size[::-1], expected["true_image_shape"][:2]
    truth = zip(*(expected.get(f"groundtruth_{x}", []) for x in ("boxes", "classes")), strict=True)
    objects = [{"box": box[Y_FIRST] * (size[::-1] * 2), "label": id - 1} for box, id in truth]
    example = make_split(IMAGE, size, objects, classes=list(map(str, IDS))).examples[0]
    requests = [LoadRequest(example, sides, (config.data.size,) * 2, slots=8)]
    batch = next(load_batches(lambda _: requests, 1, unaugmented(config.data), False, 1)).batch
    return SimpleNamespace(**locals())


def assert_close(found, expected):
    print(f"{abs(np.asarray(found) - expected).max():.1e}", end=" ")
    np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0)


def in_their_order(ours, model):
    """Of a cell's anchors, where those come from scales and ratios."""
    anchors, ours = model.config.anchors, np.asarray(ours)
    if model.config.type == "ssd" and not model.config.ssd.has_pyramid:
        return ours
    by_cell = ours.reshape(-1, len(anchors.scales), len(anchors.ratios), *ours.shape[1:])
    return by_cell.swapaxes(1, 2).reshape(ours.shape)


def test_the_raw_outputs_are_the_originals(zoo):
    model, batch, expected = zoo.model, zoo.batch, zoo.expected
    if model.config.type == "ssd":
        logits, deltas, anchors = model._forward(batch.images)
        found = in_their_order(anchors, model)[:, Y_FIRST] / zoo.config.data.size
        assert_close(found, expected["anchors"])
        assert_close(in_their_order(deltas[0], model)[:, Y_FIRST], expected["box_encodings"])
        found = in_their_order(logits[0], model)[expected["class_rows"]]
        return assert_close(found, expected["class_logits"][:, 1:])
    maps, first = model._first_stage(batch.images)
    assert_close(in_their_order(first.anchors, model)[:, Y_FIRST], expected["anchors"])
    assert_close(in_their_order(first.deltas[0], model)[:, Y_FIRST], expected["rpn_box_encodings"])
    assert_close(in_their_order(first.logits[0], model), np.diff(expected["rpn_logits"])[:, 0])
    proposals = model._rpn.propose(first, batch.sizes)
    boxes = proposals.boxes[0].numpy()[proposals.is_real[0]]
    # Scores that its softmax rounds to 1 come in any order, and some boxes come more than once.
    order, unpaired = [], list(range(len(boxes)))
    for gaps in abs(expected["proposals"][:, None] - boxes[:, Y_FIRST]).max(axis=2):
        order.append(unpaired.pop(gaps[unpaired].argmin()))
    assert not unpaired
    boxes = boxes[order]
    assert_close(boxes[:, Y_FIRST] / 640, expected["proposals"] / 640)
    logits, deltas = model._box_head._forward(maps, tf.constant(boxes[None]))
    assert_close(np.roll(logits[0], 1, axis=1), expected["class_logits"])
    assert_close(deltas[0, :, 0].numpy()[:, Y_FIRST], expected["box_encodings"])


def test_the_served_detections_are_the_originals(zoo):
    state = SimpleNamespace(config=zoo.config, canvas=None, class_ids=IDS)
    found = serving_function(zoo.model, state)(np.asarray(Image.open(IMAGE))[None])
    np.testing.assert_array_equal(found["detection_classes"][0], zoo.expected["detection_classes"])
    for name in ("detection_scores", "detection_boxes"):
        assert_close(found[name][0], zoo.expected[name])


def test_ssd_matches_and_loses_as_the_original_does(zoo):
    if zoo.config.model.type != "ssd":
        pytest.skip("only the SSDs come with their losses")
    model, batch, expected = zoo.model, zoo.batch, zoo.expected
    truth = batch.boxes, batch.is_object, batch.is_ignored
    anchors = model._forward(batch.images).anchors
    found = match(anchors[None], *truth, (0.5, 0.5), "first")
    slots = in_their_order(np.where(found.is_positive, found.slot, -1)[0], model)
    if (tied := np.flatnonzero(slots != expected["matches"])).size:
        # The original's rounding chose another of two anchors that are equally good.
        (slot,) = set(slots[tied]) - {-1}
        first, second = iou(in_their_order(anchors, model)[tied], batch.boxes[0, slot]).numpy()
        assert first == pytest.approx(second, rel=1e-5)
        return
    # The original also learns a column for the background, which here is one more class.
    load(model := build_model(model.config, 91), zoo.prefix, [*IDS, 0])
    model.variables["head/mean_matches"].assign(np.sum(slots >= 0))
    terms = model.training_pass(batch).terms
    assert terms["box"][0].numpy() == pytest.approx(expected["localization_loss"], rel=1e-3)
    assert terms["class"][0].numpy() == pytest.approx(expected["classification_loss"], rel=1e-3)


def test_other_classes_get_a_new_class_layer_and_nothing_else(zoo, capsys):
    load(build_model(zoo.model.config, 2), zoo.prefix, [1, 2])
    assert capsys.readouterr().out.endswith(("fresh: head/classes\n", "fresh: box_head/classes\n"))


def test_another_backbone_is_refused_with_the_offer_of_imagenet(zoo):
    is_resnet = backbone_of(zoo.config.model).reads_resnet_settings
    other = {"model.backbone": "resnet101" if is_resnet else "mobilenet_v1"}
    with pytest.raises(InputError, match=r"(?s)normed layers where.*model\.weights=auto"):
        load(build_model(model_of(zoo.pipeline, other), 2), zoo.prefix, [1, 2])
