base: mask_rcnn_r50_coco
model:
  backbone: resnet101
