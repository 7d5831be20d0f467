base: efficientdet_d0_coco
model:
  backbone: efficientnet_b2
  pyramid: {channels: 112, repeats: 5}
data:
  size: 768
