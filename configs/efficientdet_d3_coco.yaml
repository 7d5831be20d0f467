base: efficientdet_d0_coco
model:
  backbone: efficientnet_b3
  ghost_size: 8
  pyramid: {channels: 160, repeats: 6}
  ssd: {convolutions: 4}
data:
  size: 896
train:
  batch_per_rank: 8
