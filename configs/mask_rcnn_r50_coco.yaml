base: faster_rcnn_r50_coco
model:
  type: mask_rcnn
