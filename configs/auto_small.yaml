# For your own photographs, from a few dozen to a few thousand; CPUs train it in minutes.
# What is not set here is chosen from the data, and printed.
model:
  backbone: resnet18
  pyramid: {channels: 64}
  box_head: {stride_16_size: 112, balance_classes: true}
  mask_head: {group_norm: true, samples: 32, weight: 2}
  detections: {nms_iou: 0.6, min_score: 0.01}
data:
  buckets: 2
  augment: {colour: 0.2}
train:
  recipe: from_data
  batch_per_rank: 4
optimizer:
  type: muon
  learning_rate: 6e-3
  reference_batch: 8
  scaling: sqrt
  decay: linear
  momentum: 0.8
  beta2: 0.99
  weight_decay: 0.05
