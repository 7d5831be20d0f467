# Written by hvd_detect. Pass it as --config to repeat the run.
model:
  type: mask_rcnn
  backbone: resnet18
  backbone_width: 8
  weights: none
  norm: group
  frozen_stages: 5
  init_from: null
  pyramid:
    enabled: true
    channels: 8
    min_level: 3
    max_level: 6
  anchors:
    size: 2.0
    scales:
    - 1.0
    - 1.5
    ratios:
    - 0.25
    - 0.5
    - 1.0
    - 2.0
    - 4.0
  retinanet:
    convolutions: 4
    group_norm: true
    background_iou: 0.4
    object_iou: 0.5
    focal_alpha: 0.25
    focal_gamma: 2.0
    score_by_iou: true
    box_loss: giou
    box_weight: 1.0
  rpn:
    background_iou: 0.3
    object_iou: 0.6
    samples: 256
    object_share: 0.5
    candidates: 1000
    nms_iou: 0.7
    proposals: 300
  box_head:
    object_iou: 0.5
    samples: 16
    object_share: 0.25
    pooling: align
    pool_size: 7
    stride_16_size: 112.0
    width: 8
    jitter: 0.35
    per_class: false
    score_by_iou: true
    box_loss: giou
    box_weight: 5.0
  mask_head:
    convolutions: 4
    pool_size: 14
    group_norm: true
    samples: 4
  detections:
    limit: 100
    min_score: 0.01
    nms_iou: 0.5
data:
  path: shapes
  val: null
  label_map: null
  holdout: 0.1
  max_unreadable: 0.05
  size: 192
  short_side: null
  stretch: false
  buckets: 4
  augment:
    flip: 0.5
    scale:
    - 1.0
    - 1.0
    crop: 1.0
    colour: 0.0
train:
  epochs: null
  steps: 3
  batch_per_rank: null
  global_batch: 4
  micro_batch: null
  seed: 0
  precision: float32
  xla: false
  allreduce: ring
  log_every: 1
  checkpoint_every: 2
  checkpoint_seconds: 600.0
  keep_checkpoints: 3
  eval_every: 0
  check_every: 500
  balance: false
  stall_seconds: 300.0
  slow_work_seconds: 3600.0
optimizer:
  type: adamw
  learning_rate: 0.001
  reference_batch: 8
  scaling: sqrt
  warmup_steps: 25
  decay: cosine
  decay_at:
  - 0.667
  - 0.889
  decay_factor: 0.1
  momentum: 0.9
  beta2: 0.99
  weight_decay: 0.0001
  clip_norm: 10.0
