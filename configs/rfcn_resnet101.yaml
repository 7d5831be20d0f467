base: faster_rcnn_resnet101
model:
  type: rfcn
  box_head: {samples: 256}
