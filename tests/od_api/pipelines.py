"""Small pipeline configs of the tests' own, and what they become."""

from hvd_detect.config.keys import updated
from hvd_detect.config.loading import make_config
from hvd_detect.models.registry import resolve_model
from hvd_detect.od_api.pipeline import translate_pipeline
from hvd_detect.od_api.pipeline_file import read_pipeline
from hvd_detect.od_api.translated_job import fit_batch
from hvd_detect.weights.loading import load_first_weights

LAYERS = """conv_hyperparams {
  activation: RELU_6 regularizer { l2_regularizer { weight: 4e-5 } }
  batch_norm { scale: true decay: 0.9 } }"""
SSD = f"""model {{ ssd {{
  num_classes: 2
  image_resizer {{ fixed_shape_resizer {{ height: 48 width: 64 }} }}
  feature_extractor {{ type: "ssd_mobilenet_v1" depth_multiplier: 0.25 num_layers: 3 {LAYERS} }}
  box_coder {{ faster_rcnn_box_coder {{}} }}
  matcher {{ argmax_matcher {{ unmatched_threshold: 0.4 force_match_for_each_row: true }} }}
  similarity_calculator {{ iou_similarity {{}} }}
  anchor_generator {{ ssd_anchor_generator {{ num_layers: 3 aspect_ratios: [1.0, 2.0] }} }}
  box_predictor {{ convolutional_box_predictor {{ use_dropout: false {LAYERS} }} }}
  loss {{
    classification_loss {{ weighted_sigmoid {{}} }}
    localization_loss {{ weighted_smooth_l1 {{}} }}
    hard_example_miner {{ num_hard_examples: 20 max_negatives_per_positive: 3 }} }}
  post_processing {{ score_converter: SIGMOID }} }} }}
"""
COSINE = """cosine_decay_learning_rate {
  learning_rate_base: .002 total_steps: 6 warmup_learning_rate: .001 warmup_steps: 2 }"""


def pipeline_text(data="data", batch=4, steps=6, schedule=COSINE, more="", model=SSD):
    def reader(split):
        return f"""{{ label_map_path: "{data}/label_map.pbtxt"
  tf_record_input_reader {{ input_path: "{data}/{split}.record-?????-of-00001" }} }}"""

    return f"""# A comment, with a "quote
{model}train_config {{
  batch_size: {batch} num_steps: {steps} {more}
  data_augmentation_options {{ random_horizontal_flip {{}} }}
  optimizer {{ momentum_optimizer {{ learning_rate {{ {schedule} }} }} }} }}
train_input_reader {reader("train")}
eval_input_reader {reader("val")}
"""


def saved(folder, text, name="pipeline.config"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


def job_of(path, overrides=None):
    return translate_pipeline(read_pipeline(path), str(path), overrides or {})


def config_of(path, overrides=None, ranks=1, resumed=None):
    job, overrides = job_of(path, overrides), overrides or {}
    return make_config(job.checked(fit_batch(job, overrides, ranks, resumed)[0]) | overrides)


def load(model, checkpoint, ids):
    model.config = updated(model.config, {"init_from": str(checkpoint)})
    load_first_weights(model, list(map(str, ids)), ids)


def model_of(path, overrides=None):
    return resolve_model(config_of(path, overrides).model)
