# Written by hvd_detect. Pass it as --config to repeat the run.
model:
  type: ssd
  backbone: mobilenet_v1
  backbone_padding: exact
  zoo_backbone: false
  atrous: false
  backbone_width: 64
  depth_multiplier: 0.25
  weights: none
  norm: sync
  ghost_size: 4
  norm_momentum: 0.9
  frozen_stages: 5
  trainable: null
  init_from: null
  init_averaged: false
  init_except: null
  resnet:
    layout: torch
    activation: relu
    norm_epsilon: 1.0e-05
    strided_head: false
  pyramid:
    enabled: true
    channels: 64
    min_level: 4
    max_level: 6
    chained: false
    smooth_top: true
    type: fpn
    repeats: 3
    fusion: weighted
  anchors:
    size: 4.0
    scales:
    - 1.0
    - 1.26
    - 1.587
    ratios:
    - 0.5
    - 1.0
    - 2.0
    offset: 0.5
    rounded: false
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
    class_loss: focal
  ssd:
    convolutions: 4
    background_iou: 0.4
    object_iou: 0.5
    match_best: first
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
    separable_extras: auto
    norm: sync
    kernel_size: 1
    class_loss: sigmoid
    mining: true
    negatives_per_object: 3.0
    least_negatives: 0
    most_mined: 20
    anchor_sizes:
    - 0.2
    - 0.95
    anchor_ratios:
    - 1.0
    - 0.5
    anchor_between: 1.0
    anchor_smallest: 0.1
    anchor_grid: fitted
  gfl:
    convolutions: 2
    bins: 12
    positives: 7
    score_power: 0.5
    iou_power: 4.0
    class_loss: focal
    class_weight: 2.0
    box_loss: giou
    box_weight: 2.0
    edge_weight: 0.5
  centernet:
    neck: fpn
    neck_widths:
    - 256
    - 128
    - 64
    separable_neck: false
    norm: auto
    head_width: 256
    separable_heads: false
    peak_iou: 0.7
    focal_gamma: 2.0
    penalty_power: 4.0
    class_weight: 1.0
    size_weight: 0.1
    offset_weight: 1.0
    giou_weight: 0.0
    keypoint_weights:
    - 1.0
    - 1.0
    - 0.1
    keypoint_spreads: null
    offset_radius: 1
    offset_per_keypoint: true
  keypoints:
    names: null
    mirrored: null
    edges: null
    labels: null
  detr:
    width: 256
    heads: 8
    mlp_width: 2048
    decoder_layers: 6
    queries: 100
    class_weight: 1.0
    box_weight: 5.0
    giou_weight: 2.0
    encoder_layers: 6
    dropout: 0.1
    background_weight: 0.1
  dfine:
    width: 256
    heads: 8
    mlp_width: 1024
    decoder_layers: 3
    queries: 300
    class_weight: 1.0
    box_weight: 5.0
    giou_weight: 2.0
    neck_mlp_width: 1024
    fusion_width: 64
    fusion_blocks: 1
    norm: auto
    points: null
    bins: 33
    spread: 4.0
    denoising: 100
    edge_weight: 0.15
    distillation_weight: 1.5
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
    dilation: 1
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
    zoo_side: null
    zoo_width: auto
  rfcn:
    width: 1024
    bins: 3
    points: 6
  classifier:
    dropout: 0.2
    label_smoothing: 0.0
    class_loss: softmax
  quantisation:
    enabled: false
    delay: 100
    momentum: 0.99
  detections:
    limit: 100
    min_score: 1.0e-08
    nms_iou: 0.6
    across_classes: false
    clip_first: false
  options: {}
data:
  path: /tmp/released/pipeline/records/train.record-?????-of-00001
  more: null
  val: /tmp/released/pipeline/records/val.record-?????-of-00001
  more_val: null
  label_map: /tmp/released/pipeline/records/label_map.pbtxt
  format: auto
  exif: auto
  yolo_points: auto
  keypoints: false
  crowds: ignore
  holdout: 0.0
  max_unreadable: 0.05
  rename: {}
  leave_out: null
  repeat_below: 0.0
  size: 64
  short_side: 48
  stretch: true
  tile: null
  tile_overlap: 0.25
  buckets: 4
  resize:
    method: corner
    padding: 0
    square: false
  augment:
    flip: 0.5
    vertical_flip: 0.0
    scale:
    - 1.0
    - 1.0
    crop: 1.0
    ssd_crop: false
    colour: 0.0
    hue: 0.0
    brightness: 0.2
    contrast:
    - 1.0
    - 1.0
    saturation:
    - 1.0
    - 1.0
    quarter_turn: 0.0
    window:
      chance: 0.0
      area:
      - 0.1
      - 1.0
      aspect:
      - 0.75
      - 1.33
      covered: 1.0
    pad:
    - 0
    - 0
    square_crop: null
    square_zoom: null
    mosaic: 0.0
    copy_paste: 0.0
    mixup: 0.0
    heavy_until: 0.85
    rotation: 0.0
    shear: 0.0
    zoom_out: 1.0
    blur: 0.0
  transforms: null
train:
  recipe: fixed
  epochs: null
  steps: 3
  batch_per_rank: null
  global_batch: 4
  micro_batch: null
  seed: 0
  precision: float32
  xla: false
  allreduce: ring
  allreduce_precision: float32
  log_every: 1
  checkpoint_every: 2
  checkpoint_seconds: 600.0
  keep_checkpoints: 3
  eval_every: 0
  patience: null
  check_every: 500
  balance: false
  stall_seconds: 300.0
  slow_work_seconds: 3600.0
  loggers: null
optimizer:
  type: sgd
  learning_rate: 0.002
  reference_batch: 4
  scaling: linear
  warmup_steps: 2
  warmup_from: 0.5
  decay: cosine
  decay_start: 2.0
  decay_end: 6.0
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
  beta2: 0.999
  adam_epsilon: 1.0e-08
  rmsprop_decay: 0.9
  rmsprop_epsilon: 1.0
  weight_decay: 4.0e-05
  ema_decay: 0.0
  clip_norm: 0.0
  rate_factors: {}
  weight_decays: {}
scoring:
  limit: null
  sigmas: null
