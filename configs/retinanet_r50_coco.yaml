# The standard 1x COCO recipe: 90,000 steps of 16 images. The other *_coco configs build on it.
model:
  type: retinanet
  backbone: resnet50
  retinanet: {group_norm: false, score_by_iou: false, box_loss: l1}
data:
  size: 1333
  short_side: 800
  augment: {scale: [0.8, 1.0]}
train:
  epochs: 12.2
  batch_per_rank: 2
  checkpoint_every: 2500
  eval_every: 10000
optimizer:
  type: sgd
  learning_rate: 0.01
  reference_batch: 16
  warmup_steps: 1000
  decay: step
  clip_norm: 35
