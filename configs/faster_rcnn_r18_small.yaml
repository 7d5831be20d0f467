base: retinanet_r18_small
model:
  type: faster_rcnn
  pyramid: {max_level: 6}
  anchors: {size: 3, scales: [1]}
  rpn: {candidates: 750, proposals: 300}
  box_head:
    samples: 128
    object_share: 0.5
    width: 256
    stride_16_size: 112
    box_loss: giou
    box_weight: 5
  detections: {nms_iou: 0.5}
