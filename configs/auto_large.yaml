# For the best score, on a GPU. The first half of DINOv2 stays as it is, and the rest learns slowly.
# What is not set here or in auto_small is chosen from the data, and printed.
base: auto_small
model:
  backbone: dinov2_small_adapter
  frozen_stages: 3
  pyramid: {channels: 128}
  anchors: {offset: middle}
  gfl: {mirror: true}
  detections: {vote: true}
train:
  recipe_size: large
optimizer:
  learning_rate: 4e-3
  rate_factors: {backbone: 0.03, backbone/stage3: 0.04, backbone/stage4: 0.06}
