# From scratch: this backbone has no ImageNet weights here.
base: ssdlite_mobilenet_v3
model:
  backbone: mobilenet_edgetpu
