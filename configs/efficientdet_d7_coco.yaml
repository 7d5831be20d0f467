base: efficientdet_d0_coco
model:
  backbone: efficientnet_b6
  ghost_size: 2
  pyramid: {channels: 384, repeats: 8, fusion: sum}
  ssd: {convolutions: 5}
data:
  size: 1536
train:
  batch_per_rank: 2
