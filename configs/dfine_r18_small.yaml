# D-FINE with N's decoder on an ImageNet backbone, for where the COCO weights cannot be had.
base: retinanet_r18_small
model:
  type: dfine
  pyramid: {channels: 128, min_level: 4}
  dfine: {width: 128, mlp_width: 512, neck_mlp_width: 512, fusion_width: 32, queries: 100, denoising: 50}
  detections: {min_score: 0}
optimizer:
  learning_rate: 2e-3
  clip_norm: 0.1
