# For a few hundred images; CPUs train it in minutes. The other *_small configs share this recipe.
model:
  type: retinanet
  backbone: resnet18
  pyramid: {channels: 64}
  anchors: {size: 2}
  detections: {nms_iou: 0.6}
data:
  size: 320
  augment: {scale: [0.9, 1.1], colour: 0.1}
train:
  epochs: 10
  batch_per_rank: 4
optimizer:
  type: muon
  learning_rate: 4e-3
  reference_batch: 8
  scaling: sqrt
  warmup_steps: 25
  decay: linear
  momentum: 0.8
  beta2: 0.99
