# A narrow RetinaNet that learns the generated `shapes` set from scratch in a few minutes on CPUs.
model:
  backbone: resnet18
  backbone_width: 16
  weights: none
  pyramid: {channels: 32, max_level: 5}
  anchors: {size: 2, ratios: [1]}
  retinanet: {convolutions: 2}
data:
  path: shapes
  size: 160
  augment: {scale: [0.8, 1.2], colour: 0.2}
train:
  epochs: 14
  batch_per_rank: 4
  log_every: 100
  eval_every: 500
optimizer:
  learning_rate: 2e-3
  scaling: sqrt
  warmup_steps: 50
