# One map at stride 8, for small objects. model.type=mask_rcnn adds masks.
base: faster_rcnn_resnet101
model:
  backbone: resnet50
  atrous: true
  anchors: {size: 32}
  rpn: {dilation: 2}
