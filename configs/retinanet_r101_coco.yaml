base: retinanet_r50_coco
model:
  backbone: resnet101
