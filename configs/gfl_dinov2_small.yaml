# GFL on DINOv2. The backbone learns at a twentieth of the rate, so that it keeps what it knows.
base: retinanet_r18_small
model:
  type: gfl
  backbone: dinov2_small
  frozen_stages: 4
  pyramid: {max_level: 5}
  anchors: {offset: middle}
  detections: {min_score: 0.01}
train:
  epochs: 4
optimizer:
  rate_factors: {backbone: 0.05}
