base: efficientdet_d6_coco
data:
  size: 1536
