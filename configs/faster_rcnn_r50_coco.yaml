base: retinanet_r50_coco
model:
  type: faster_rcnn
  pyramid: {min_level: 2, max_level: 6}
  anchors: {size: 8, scales: [1]}
optimizer:
  learning_rate: 0.02
