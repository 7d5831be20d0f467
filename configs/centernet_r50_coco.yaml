# The Object Detection API's schedule: 250,000 steps of 128 images.
model:
  type: centernet
  backbone: resnet50
  norm: ghost
  ghost_size: 16
  norm_momentum: 0.99
  frozen_stages: 0
data:
  size: 512
  augment:
    {hue: 0.02, brightness: 0.2, contrast: [0.8, 1.25], saturation: [0.8, 1.25],
     square_crop: [0.6, 1.3]}
train:
  epochs: 270
  batch_per_rank: 16
  checkpoint_every: 2500
  eval_every: 10000
optimizer:
  type: adamw
  learning_rate: 1e-3
  reference_batch: 128
  scaling: sqrt
  warmup_steps: 5000
  weight_decay: 0
