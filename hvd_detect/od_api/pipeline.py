"""A whole pipeline config, as our settings and a report."""

import re
from typing import Any

from hvd_detect.config.loading import Settings
from hvd_detect.errors import InputError
from hvd_detect.od_api.augmentation import translate_augmentation
from hvd_detect.od_api.centernet import keypoints_elsewhere, translate_centernet
from hvd_detect.od_api.faster_rcnn import translate_faster_rcnn
from hvd_detect.od_api.field_verdicts import Fields
from hvd_detect.od_api.optimizer import translate_optimizer
from hvd_detect.od_api.report import Report
from hvd_detect.od_api.ssd import translate_ssd
from hvd_detect.od_api.translated_job import NO_LIMIT, Job, settle_weights
from hvd_detect.od_api.usual_mistakes import lint_pipeline

_MODELS = {
    "ssd": translate_ssd,
    "faster_rcnn": translate_faster_rcnn,
    "center_net": translate_centernet,
}
_ALL_STAGES = 5
_CHECKPOINT_KINDS = (
    "fine_tune_checkpoint_type from_detection_checkpoint load_all_detection_checkpoint_vars"
)


def translate_pipeline(
    message: Any, source: str, overrides: Settings, steps: int | None = None
) -> Job:
    """A pipeline as our job. `steps` replaces its length, and `overrides` are still to follow."""
    pipeline = Fields(message, source)
    if not pipeline.has("model"):
        raise InputError(f"{source} has no `model` section. Is it a pipeline config?")
    (kind, model), train = pipeline.model.one_of(*_MODELS), pipeline.train_config
    settings = _MODELS[kind](model) | _training(pipeline, steps)
    is_tf2 = kind == "center_net" or model.feature_extractor.type.endswith("_keras")
    settings |= _frozen_layers(train, is_tf2)
    if "model.keypoints.names" in settings:
        settings |= keypoints_elsewhere(pipeline, settings["model.keypoints.names"])
    data, fields = _data(pipeline)
    settings |= data | translate_augmentation(train.data_augmentation_options)
    if not train.add_regularization_loss:
        settings["optimizer.weight_decay"] = 0.0
    if pipeline.graph_rewriter.has("quantization"):
        rounding = pipeline.graph_rewriter.quantization
        rounding.require(weight_bits=8, activation_bits=8)
        settings |= {
            "model.quantisation.enabled": True,
            "model.quantisation.delay": rounding.delay or 1,
        }
    if train.fine_tune_checkpoint:
        settings["model.init_from"] = train.fine_tune_checkpoint
        fields["model.init_from"] = train.path("fine_tune_checkpoint")
        train.ignore(_CHECKPOINT_KINDS, "every layer that fits is loaded, and the run says which")
    else:
        train.ignore(_CHECKPOINT_KINDS, "there is no fine_tune_checkpoint")
    settings, notes = settle_weights(settings, overrides)
    warnings = notes + lint_pipeline(settings, overrides, model.num_classes)
    return Job(settings, Report(source, pipeline.lines(), warnings, []), fields)


def _training(pipeline: Fields, steps: int | None) -> Settings:
    train, scoring = pipeline.train_config, pipeline.eval_config
    if train.batch_size < 1:
        train.refuse("batch_size", "it must be 1 or more.")
    if train.gradient_clipping_by_norm:
        train.approximate("gradient_clipping_by_norm", "on all gradients' norm, after their sum")
    if any(not name.startswith("coco_") for name in scoring.metrics_set):
        scoring.approximate("metrics_set", "COCO's scores; `evaluate --voc` gives Pascal VOC's")
    if steps and train.num_steps:
        train.ignore("num_steps", "--num_train_steps decides")
    settings = translate_optimizer(train.optimizer, scoring.use_moving_averages)
    if scoring.use_moving_averages and "optimizer.ema_decay" not in settings:
        scoring.ignore("use_moving_averages", "no average is kept")
    return settings | {
        "model.init_averaged": scoring.use_moving_averages,
        "train.global_batch": train.batch_size,
        "train.steps": steps or train.num_steps or NO_LIMIT,
        "optimizer.reference_batch": train.batch_size,
        "optimizer.clip_norm": train.gradient_clipping_by_norm,
    }


def _frozen_layers(train: Fields, is_tf2: bool) -> Settings:
    names = "freeze_variables update_trainable_variables"
    if is_tf2:
        train.ignore(names, "as in TensorFlow 2; model.frozen_stages and model.trainable do that")
    elif any(re.search("FeatureExtractor", each) for each in train.freeze_variables):
        train.approximate(names, "the whole backbone is frozen; model.frozen_stages chooses less")
        return {"model.frozen_stages": _ALL_STAGES}
    else:
        train.approximate(names, "all layers train; model.trainable chooses among our own names")
    return {"model.frozen_stages": 0}


def _data(pipeline: Fields) -> tuple[Settings, dict[str, str]]:
    """The data's settings, and the field that each path came from."""
    settings: Settings = {"data.holdout": 0.0}
    readers, fields = [pipeline.train_input_reader, *pipeline.eval_input_reader], {}
    for key, reader in zip(("data.path", "data.val"), readers, strict=False):
        reader.require(input_type="TF_EXAMPLE", num_additional_channels=0)
        records = reader.tf_record_input_reader
        if paths := [path.strip() for path in records.input_path if path.strip()]:
            settings[key], fields[key] = ",".join(paths), records.path("input_path")
        if (label_map := reader.label_map_path.strip()) and "data.label_map" not in settings:
            settings["data.label_map"] = label_map
            fields["data.label_map"] = reader.path("label_map_path")
        elif label_map != settings.get("data.label_map", ""):
            reader.ignore("label_map_path", "the training data's label map holds for all")
    if readers[0].sample_1_of_n_examples > 1:
        readers[0].approximate("sample_1_of_n_examples", "every record is trained on")
    for reader in readers[2:]:
        why = "only the first is scored; `evaluate --data` scores another"
        reader.ignore("tf_record_input_reader label_map_path", why)
    return settings, fields
