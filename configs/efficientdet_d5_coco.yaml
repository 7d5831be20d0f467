base: efficientdet_d0_coco
model:
  backbone: efficientnet_b5
  ghost_size: 2
  pyramid: {channels: 288, repeats: 7}
  ssd: {convolutions: 4}
data:
  size: 1280
train:
  batch_per_rank: 2
