"""Translates a whole pipeline config into our settings and a report."""

from typing import Any

from hvd_detect.config.loading import Settings
from hvd_detect.errors import InputError
from hvd_detect.od_api.augmentation import translate_augmentation
from hvd_detect.od_api.centernet import keypoints_outside_model, translate_centernet
from hvd_detect.od_api.faster_rcnn import translate_faster_rcnn
from hvd_detect.od_api.field_verdicts import Section
from hvd_detect.od_api.optimizer import translate_optimizer
from hvd_detect.od_api.report import Report
from hvd_detect.od_api.shared_sections import is_tf2
from hvd_detect.od_api.ssd import translate_ssd
from hvd_detect.od_api.translated_job import NO_LIMIT, TranslatedJob, settle_weights
from hvd_detect.od_api.usual_mistakes import find_mistakes

_TRANSLATORS = {
    "ssd": translate_ssd,
    "faster_rcnn": translate_faster_rcnn,
    "center_net": translate_centernet,
}
_ALL_STAGES = 5
_CHECKPOINT_OPTIONS = (
    "fine_tune_checkpoint_type from_detection_checkpoint load_all_detection_checkpoint_vars"
)


def translate_pipeline(
    message: Any, source: str, overrides: Settings, steps: int | None = None
) -> TranslatedJob:
    """Translates the protobuf `message` that was read from the file `source`.

    `steps` replaces the pipeline's num_steps. The user's `overrides` steer the translation and its
    warnings, but the caller still has to apply them.
    """
    pipeline = Section(message, source)
    if not pipeline.has("model"):
        raise InputError(f"{source} has no `model` section. Is it a pipeline config?")
    kind, model = pipeline.model.one_of(*_TRANSLATORS)
    train = pipeline.train_config

    settings = _TRANSLATORS[kind](model)
    settings |= _training(pipeline, steps)
    is_for_tf2 = kind == "center_net" or is_tf2(model.feature_extractor)
    settings["model.frozen_stages"] = _frozen_stages(train, is_for_tf2)
    if "model.keypoints.names" in settings:
        settings |= keypoints_outside_model(pipeline, settings["model.keypoints.names"])
    data_settings, path_fields = _data(pipeline)
    settings |= data_settings
    settings |= translate_augmentation(train.data_augmentation_options)
    if not train.add_regularization_loss:
        settings["optimizer.weight_decay"] = 0.0
    if pipeline.graph_rewriter.has("quantization"):
        quantisation = pipeline.graph_rewriter.quantization
        quantisation.require(weight_bits=8, activation_bits=8)
        settings["model.quantisation.enabled"] = True
        settings["model.quantisation.delay"] = quantisation.delay or 1
    if train.fine_tune_checkpoint:
        settings["model.init_from"] = train.fine_tune_checkpoint
        path_fields["model.init_from"] = train.path("fine_tune_checkpoint")
        train.ignore(_CHECKPOINT_OPTIONS, "every layer that fits is loaded, and the run says which")
    else:
        train.ignore(_CHECKPOINT_OPTIONS, "there is no fine_tune_checkpoint")

    settings, warnings = settle_weights(settings, overrides)
    warnings += find_mistakes(settings, overrides, model.num_classes)
    report = Report(source, pipeline.lines(), warnings, notes=[])
    return TranslatedJob(settings, report, path_fields)


def _training(pipeline: Section, steps: int | None) -> Settings:
    train = pipeline.train_config
    evaluation = pipeline.eval_config
    if train.batch_size < 1:
        train.refuse("batch_size", "it must be 1 or more.")
    if train.gradient_clipping_by_norm:
        train.approximate("gradient_clipping_by_norm", "on all gradients' norm, after their sum")
    if any(not name.startswith("coco_") for name in evaluation.metrics_set):
        evaluation.approximate("metrics_set", "COCO's scores; `evaluate --voc` gives Pascal VOC's")
    if steps and train.num_steps:
        train.ignore("num_steps", "--num_train_steps decides")
    settings = translate_optimizer(train.optimizer, evaluation.use_moving_averages)
    if evaluation.use_moving_averages and "optimizer.ema_decay" not in settings:
        evaluation.ignore("use_moving_averages", "no average is kept")
    return settings | {
        "model.init_averaged": evaluation.use_moving_averages,
        "train.global_batch": train.batch_size,
        "train.steps": steps or train.num_steps or NO_LIMIT,
        "optimizer.reference_batch": train.batch_size,
        "optimizer.clip_norm": train.gradient_clipping_by_norm,
    }


def _frozen_stages(train: Section, is_for_tf2: bool) -> int:
    names = "freeze_variables update_trainable_variables"
    if is_for_tf2:
        train.ignore(names, "as in TensorFlow 2; model.frozen_stages and model.trainable do that")
        return 0
    if any("FeatureExtractor" in pattern for pattern in train.freeze_variables):
        train.approximate(names, "the whole backbone is frozen; model.frozen_stages chooses less")
        return _ALL_STAGES
    train.approximate(names, "all layers train; model.trainable chooses among our own names")
    return 0


def _data(pipeline: Section) -> tuple[Settings, dict[str, str]]:
    """Returns the data's settings, and for each key with a path, the field that gave the path."""
    train_reader = pipeline.train_input_reader
    eval_readers = pipeline.eval_input_reader
    readers = {"data.path": train_reader}
    if eval_readers:
        readers["data.val"] = eval_readers[0]

    settings: Settings = {"data.holdout": 0.0}
    path_fields = {}
    for key, reader in readers.items():
        reader.require(input_type="TF_EXAMPLE", num_additional_channels=0)
        records = reader.tf_record_input_reader
        paths = [path.strip() for path in records.input_path if path.strip()]
        if paths:
            settings[key] = ",".join(paths)
            path_fields[key] = records.path("input_path")
        label_map = reader.label_map_path.strip()
        if label_map and "data.label_map" not in settings:
            settings["data.label_map"] = label_map
            path_fields["data.label_map"] = reader.path("label_map_path")
        elif label_map != settings.get("data.label_map", ""):
            reader.ignore("label_map_path", "the training data's label map holds for all")

    if train_reader.sample_1_of_n_examples > 1:
        train_reader.approximate("sample_1_of_n_examples", "every record is trained on")
    for reader in eval_readers[1:]:
        why = "only the first is scored; `evaluate --data` scores another"
        reader.ignore("tf_record_input_reader label_map_path", why)
    return settings, path_fields
