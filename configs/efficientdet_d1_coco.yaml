base: efficientdet_d0_coco
model:
  backbone: efficientnet_b1
  pyramid: {channels: 88, repeats: 4}
data:
  size: 640
