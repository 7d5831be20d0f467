"""Writes references/: checkpoints' names and shapes, and what the Object Detection API computes.

python -m tests.od_api.make_references MODELS PUBLISHED CASE...

MODELS is a checkout of tensorflow/models with its protos compiled, and PUBLISHED holds the folders
that `Case.graph` names. It needs tf_keras, tf-slim and gin-config. TensorFlow 1 and 2 cases cannot
share a process.
"""

import importlib.abc
import importlib.machinery
import json
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import numpy as np

from tests.od_api.generated import (
    CASES,
    REFERENCES,
    REGIONS,
    edits,
    image,
    limit_objects,
    value_of,
)

os.environ |= {"TF_USE_LEGACY_KERAS": "1", "TF_ENABLE_ONEDNN_OPTS": "0"}
import tensorflow as tf
from google.protobuf import text_format

v1 = tf.compat.v1
PIPELINES = Path(__file__).parents[3] / "shared" / "od-api" / "pipelines"
BODY = ["nose", "eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle"]


class Unneeded(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for packages that the API imports for other work."""

    def find_spec(self, name, *_):
        unneeded = (
            "tensorflow_io",
            "lvis",
            "cv2",
            "tensorflow_addons",
            "tensorflow.contrib",
            "official.vision",
            "orbit",
        )
        if name.startswith(unneeded):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


class Settings(SimpleNamespace):
    """Stands in for `tf.contrib.training.HParams`, in which NASNet keeps its sizes."""

    def set_hparam(self, name, value):
        setattr(self, name, value)


def build(case, scratch):
    importlib.import_module("tensorflow.contrib").training.HParams = Settings
    from object_detection.builders import model_builder
    from object_detection.models.keras_models import mobilenet_v2
    from object_detection.protos import pipeline_pb2

    pipeline = pipeline_pb2.TrainEvalPipelineConfig()
    text_format.Merge((PIPELINES / f"{case.config}.config").read_text() + edits(case), pipeline)
    if pipeline.model.center_net.keypoint_estimation_task:
        names = [BODY[0], *(f"{side}_{part}" for part in BODY[1:] for side in ("left", "right"))]
        points = " ".join(f'keypoints {{ id: {n} label: "{x}" }}' for n, x in enumerate(names))
        (path := Path(scratch, "map.pbtxt")).write_text(
            f'item {{ id: 1 name: "/m/01g317" {points} }}'
        )
        pipeline.model.center_net.keypoint_label_map_path = str(path)
    # One of its networks would download ImageNet's weights.
    original = mobilenet_v2.mobilenet_v2
    with patch.object(mobilenet_v2, "mobilenet_v2", lambda **x: original(**x | {"weights": None})):
        return model_builder.build(pipeline.model, is_training=False)


def outputs_of(model, case):
    pixels, sizes = model.preprocess(tf.constant(image(case.side)[None], tf.float32))
    if "rcnn" in case.config or "rfcn" in case.config:
        regions = tf.constant(REGIONS[None])
        model._first_stage_max_proposals = len(REGIONS)
        model._proposal_postprocess = lambda *_: (regions, tf.constant([len(REGIONS)]))
        model._postprocess_rpn = lambda *_: (
            regions,
            None,
            None,
            tf.constant([len(REGIONS)]),
            None,
            None,
        )
        # Training's way to masks starts from the proposals.
        model._predict_third_stage = lambda found, _: found | masks_of(model, found)
    found = model.predict(pixels, sizes)
    if "centernet" in case.config:
        heads = {
            key: x[-1] for key, x in found.items() if isinstance(x, list) and "extracted" not in key
        }
        return heads | {
            k: x for k, x in model.postprocess(found, sizes).items() if "detection_" in k
        }
    names = "anchors box_encodings class_predictions_with_background refined_box_encodings masks"
    names += " rpn_box_encodings rpn_objectness_predictions_with_background"
    return {name: found[name] for name in names.split() if name in found}


def masks_of(model, found):
    features = [found["box_classifier_features"]]
    scope = model.second_stage_box_predictor_scope
    masks = model._mask_rcnn_box_predictor.predict(features, [1], scope, prediction_stage=3)
    return {"masks": masks["mask_predictions"]}


def of_tensorflow_1(case, published, scratch):
    with tf.Graph().as_default() as graph, v1.Session() as session:
        feed = {}
        if case.graph:
            v1.train.import_meta_graph(str(published / case.graph / "model.ckpt.meta"))
            feed = {"image_tensor:0": image(case.side)[None]}
            ends = {"box_encodings": "concat", "class_predictions_with_background": "concat_1"}
            outputs = {name: graph.get_tensor_by_name(f"{op}:0") for name, op in ends.items()}
        else:
            outputs = outputs_of(build(case, scratch), case)
        variables = [x.outputs[0] for x in graph.get_operations() if x.type == "VariableV2"]
        variables = [x for x in variables if x.dtype.base_dtype == tf.float32]
        shapes = {x.op.name: x.shape.as_list() for x in variables}
        slots = {v1.placeholder(tf.float32): variable for variable in variables}
        values = {slot: value_of(case, x.op.name, shapes[x.op.name]) for slot, x in slots.items()}
        session.run([v1.assign(x, slot).op for slot, x in slots.items()], values)
        return shapes, session.run(outputs, feed)


def of_tensorflow_2(case, scratch):
    model = build(case, scratch)
    outputs_of(model, case)
    root, suffix = tf.train.Checkpoint(model=model), "/.ATTRIBUTES/VARIABLE_VALUE"
    reader = tf.train.load_checkpoint(prefix := root.write(f"{scratch}/first"))
    shapes = {k: x for k, x in reader.get_variable_to_shape_map().items() if k.endswith(suffix)}
    graph = "_CHECKPOINTABLE_OBJECT_GRAPH"
    values = [reader.get_tensor(graph), *(value_of(case, *each) for each in shapes.items())]
    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=[graph, *shapes],
        shape_and_slices=[""] * len(values),
        tensors=values,
    )
    root.read(prefix).assert_consumed()
    return shapes, {name: np.asarray(x) for name, x in outputs_of(model, case).items()}


def main(models, published, *names):
    sys.path += [models, f"{models}/research", f"{models}/research/slim"]
    sys.meta_path.insert(0, Unneeded())
    np.int, np.float = int, float  # as the older files spell them
    if is_first := CASES[names[0]].config.startswith("tf1"):
        from object_detection.utils import tf_version

        tf_version.is_tf1, tf_version.is_tf2 = lambda: True, lambda: False
        v1.disable_v2_behavior()
        # TensorFlow and TF-slim look for these under their earlier names.
        for layers in ("legacy_tf_layers", "legacy_tf_layers.normalization"):
            sys.modules[f"tf_keras.{layers}"] = importlib.import_module(f"tf_keras.src.{layers}")
        sys.modules["tensorflow.python.framework.ops"].Tensor = tf.Tensor
    REFERENCES.mkdir(exist_ok=True)
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            shapes, outputs = (
                of_tensorflow_1(CASES[name], Path(published), scratch)
                if is_first
                else of_tensorflow_2(CASES[name], scratch)
            )
        kept = {
            key: x[0, :10] if "detection_" in key else limit_objects(x)
            for key, x in outputs.items()
        }
        np.savez_compressed(REFERENCES / name, shapes=json.dumps(shapes).encode(), **kept)
        print(name, len(shapes), {key: (x.shape, f"{x.std():.2g}") for key, x in outputs.items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
