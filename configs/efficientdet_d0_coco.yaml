# The Object Detection API's schedule: 300,000 steps of 128 images. D1 to D7 build on it.
base: ssd_mobilenet_v2_fpnlite_coco
model:
  backbone: efficientnet_b0
  norm_momentum: 0.99
  pyramid: {type: bifpn, channels: 64, repeats: 3}
  anchors: {scales: [1, 1.26, 1.587]}
  ssd: {form: efficientdet, convolutions: 3, focal_gamma: 1.5}
  detections: {nms_iou: 0.5}
data:
  size: 512
  stretch: false
  augment: {crop: 1, square_zoom: [0.1, 2]}
train:
  epochs: 325
optimizer:
  warmup_steps: 2500
