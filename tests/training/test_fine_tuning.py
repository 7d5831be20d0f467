"""A fine-tuning keeps what it knows of the classes that it shares with its source."""

from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

from hvd_detect.config.schema import Config
from hvd_detect.models.model import build_model
from hvd_detect.nn.scope import values_of
from hvd_detect.runs.checkpoints import Progress, State, write_checkpoint
from hvd_detect.weights.loading import load_first_weights
from tests.launching import tiny_config
from tests.models.make_references import picture

OLD = ("ant", "bee", "cow")
MODELS = {
    "retinanet": [],
    "ssd": ["model.type=ssd", "model.ssd.form=lite"],
    "mask_gfl": ["model.type=mask_gfl"],
    "mask_rcnn": ["model.type=mask_rcnn"],
    "classifier": ["model.type=classifier"],
}


def answer(model, classes):
    found = model.predict(tf.constant(picture()[None, :64, :64]), tf.constant([[64, 64]])).row(0)
    return found._replace(labels=[classes[label] for label in found.labels])


@pytest.mark.parametrize("name", MODELS)
def test_known_classes_answer_as_before_in_any_order_and_among_new_ones(name, tmp_path):
    config = tiny_config("model.norm=frozen", *MODELS[name]).model
    source, random = build_model(config, len(OLD), seed=1), np.random.default_rng(0)
    for key, variable in source.variables.items():
        if key.startswith(source.class_layers):
            variable.assign_add(random.normal(0, 0.1, variable.shape))
    state = State(Progress(1, 1), Config(config), OLD, {}, None, None, source.spec.targets)
    write_checkpoint(tmp_path, state, values_of(source.variables), {})
    expected = answer(source, OLD)

    def fine_tuned(*classes):
        model = build_model(replace(config, init_from=str(tmp_path)), len(classes))
        load_first_weights(model, classes, [])
        return answer(model, classes)

    found = fine_tuned("cow", "ant", "bee")
    assert found.labels == expected.labels
    for field in ("boxes", "scores", *["masks"] * (found.masks is not None)):
        np.testing.assert_allclose(getattr(found, field), getattr(expected, field), atol=1e-4)
    found = fine_tuned("new", "cow", "ant", "bee")
    assert found.labels[0] == expected.labels[0]
    assert found.scores[0] == pytest.approx(expected.scores[0], rel=0.05)
