# For phones, on a few hundred to a few thousand images.
base: ssd_mobilenet_v2
model:
  type: centernet
  centernet:
    {neck_widths: [64, 32, 24], separable_neck: true, head_width: 64, separable_heads: true,
     giou_weight: 5, size_weight: 0}
data:
  size: 320
