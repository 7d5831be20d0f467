# The pooling pyramid: a third of the weights of SSD on the same backbone.
base: ssd_mobilenet_v2
model:
  backbone: mobilenet_v1
  pyramid: {channels: 512}
  ssd: {form: pooling, convolutions: 1, kernel_size: 1, anchor_smallest: none}
