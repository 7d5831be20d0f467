# EfficientDet-D0 on the recipe of the other *_small configs.
base: retinanet_r18_small
model:
  type: ssd
  backbone: efficientnet_b0
  pyramid: {type: bifpn, channels: 64, repeats: 3}
  ssd: {form: efficientdet, convolutions: 3, class_loss: focal}
