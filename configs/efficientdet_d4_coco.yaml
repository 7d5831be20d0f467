base: efficientdet_d0_coco
model:
  backbone: efficientnet_b4
  ghost_size: 4
  pyramid: {channels: 224, repeats: 7}
  ssd: {convolutions: 4}
data:
  size: 1024
train:
  batch_per_rank: 4
