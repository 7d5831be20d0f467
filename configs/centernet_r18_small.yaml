# CenterNet on the recipe of the other *_small configs. The GIoU teaches sizes in few steps.
base: retinanet_r18_small
model:
  type: centernet
  centernet: {neck_widths: [128, 64, 48], head_width: 32, giou_weight: 5, size_weight: 0}
