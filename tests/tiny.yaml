# The smallest model that still has every part, with all augmentation on and nothing that would
# soften a difference between two runs: plain SGD at a real rate, no warm-up, no clipping.
model:
  backbone: resnet18
  backbone_width: 8
  weights: none
  pyramid: {channels: 16, min_level: 4, max_level: 5}
  anchors: {size: 1.5, scales: [1]}
  retinanet: {convolutions: 1}
  gfl: {convolutions: 1, bins: 6, positives: 3}
  centernet: {neck_widths: [16, 8, 8], head_width: 8}
  rfcn: {width: 16, bins: 2, points: 2}
  detr: {width: 16, heads: 2, mlp_width: 16, encoder_layers: 1, decoder_layers: 2, queries: 10}
  dfine:
    {width: 16, heads: 2, mlp_width: 16, neck_mlp_width: 16, fusion_width: 8, decoder_layers: 2,
     queries: 10, points: [2, 1], bins: 9, denoising: 4}
  rpn: {samples: 16, candidates: 24, proposals: 12}
  box_head: {samples: 8, width: 16, pool_size: 3, stride_16_size: 16}
  mask_head: {convolutions: 1, pool_size: 4}
  detections: {limit: 10, min_score: 0}
data:
  size: 64
  augment: {scale: [0.8, 1.25], crop: 0.8, colour: 0.2}
train:
  precision: float32
  steps: 10
  global_batch: 6
  log_every: 1
  checkpoint_every: 1
  keep_checkpoints: 10
  eval_every: 0
optimizer:
  type: sgd
  learning_rate: 0.01
  reference_batch: 6
  warmup_steps: 0
  clip_norm: 0
