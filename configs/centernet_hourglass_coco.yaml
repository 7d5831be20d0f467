# From scratch, since an hourglass has no ImageNet weights: 140,000 steps of 128 images.
base: centernet_r50_coco
model:
  backbone: hourglass104
train:
  epochs: 151
