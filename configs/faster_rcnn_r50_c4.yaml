# One feature map, as in the Object Detection API and tf-faster-rcnn.
base: faster_rcnn_r50_coco
model:
  pyramid: {enabled: false, channels: 512}
  anchors: {size: 16, scales: [0.25, 0.5, 1, 2]}
  rpn: {candidates: 6000, proposals: 300}
  box_head: {samples: 128}
data:
  size: 1024
  short_side: 600
