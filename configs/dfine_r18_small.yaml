# A narrow D-FINE on an ImageNet backbone, for where the COCO weights cannot be had.
base: retinanet_r18_small
model:
  type: dfine
  dfine: {width: 128, mlp_width: 256, neck_mlp_width: 256, fusion_width: 32, queries: 100, denoising: 50}
  detections: {min_score: 0}
train:
  epochs: 18
optimizer:
  clip_norm: 0.1
