# Written by hvd_detect. Pass it as --config to repeat the run.
model:
  type: retinanet
  backbone: resnet18
  backbone_width: 8
  depth_multiplier: 1.0
  weights: none
  norm: group
  ghost_size: 4
  norm_momentum: 0.9
  frozen_stages: 5
  trainable: null
  init_from: null
  init_except: null
  resnet:
    layout: torch
    activation: relu
    norm_epsilon: 1.0e-05
    strided_head: false
  pyramid:
    enabled: true
    channels: 8
    min_level: 3
    max_level: 7
    chained: false
  anchors:
    size: 2.0
    scales:
    - 1.0
    - 1.26
    - 1.587
    ratios:
    - 0.5
    - 1.0
    - 2.0
    offset: 0.5
  retinanet:
    convolutions: 4
    background_iou: 0.4
    object_iou: 0.5
    match_best: tied
    focal_alpha: 0.25
    focal_gamma: 2.0
    score_by_iou: true
    class_weight: 1.0
    box_loss: giou
    box_weight: 1.0
    box_delta: 1.0
    box_scales:
    - 1.0
    - 1.0
    group_norm: true
  ssd:
    convolutions: 4
    background_iou: 0.5
    object_iou: 0.5
    match_best: tied
    focal_alpha: 0.25
    focal_gamma: 2.0
    score_by_iou: false
    class_weight: 1.0
    box_loss: smooth_l1
    box_weight: 1.0
    box_delta: 1.0
    box_scales:
    - 10.0
    - 5.0
    form: classic
    norm: auto
    kernel_size: 3
    class_loss: auto
    mining: auto
    negatives_per_object: 3.0
    least_negatives: auto
    most_mined: null
    anchor_sizes:
    - 0.2
    - 0.95
    anchor_ratios:
    - 1.0
    - 0.5
    - 2.0
    - 0.3333
    - 3.0
    anchor_between: 1.0
    anchor_smallest: auto
    anchor_grid: longer
  rpn:
    background_iou: 0.3
    object_iou: 0.7
    samples: 256
    object_share: 0.5
    candidates: 2000
    nms_iou: 0.7
    proposals: 1000
    border: keep
    objectness_weight: 1.0
    box_loss: l1
    box_weight: 1.0
    box_scales:
    - 1.0
    - 1.0
    match_best: tied
    activation: relu
  box_head:
    object_iou: 0.5
    samples: 512
    object_share: 0.25
    balance_classes: false
    pooling: align
    pool_size: 7
    stride_16_size: 224.0
    width: 1024
    jitter: 0.0
    per_class: true
    score_by_iou: false
    class_loss: softmax
    class_weight: 1.0
    box_loss: l1
    box_weight: 1.0
  mask_head:
    convolutions: 4
    pool_size: 14
    group_norm: false
    samples: 128
    weight: 1.0
  classifier:
    dropout: 0.2
    label_smoothing: 0.0
  quantisation:
    enabled: false
    delay: 100
    momentum: 0.99
  detections:
    limit: 100
    min_score: 0.05
    nms_iou: 0.6
    clip_first: true
data:
  path: /tmp/released/holdout_by_id/unsplit
  val: null
  label_map: null
  holdout: 0.1
  max_unreadable: 0.05
  size: 96
  short_side: null
  stretch: false
  buckets: 4
  resize:
    method: centred
    padding: 114
    square: false
  augment:
    flip: 0.5
    vertical_flip: 0.0
    scale:
    - 0.9
    - 1.1
    crop: 1.0
    ssd_crop: false
    colour: 0.1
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
  warmup_from: null
  decay: cosine
  decay_start: 0.0
  decay_end: null
  decay_to: 0.0
  factor_steps: null
  factors: null
  decay_at:
  - 0.667
  - 0.889
  decay_steps: 10000.0
  staircase: true
  decay_factor: 0.1
  momentum: 0.9
  beta2: 0.99
  adam_epsilon: 1.0e-08
  rmsprop_decay: 0.9
  rmsprop_epsilon: 1.0
  weight_decay: 0.0001
  ema_decay: 0.0
  clip_norm: 10.0
