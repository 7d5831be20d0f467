# From scratch, or from pretrained:ssdlite_mobiledet_cpu. docs/backbones.md has the other chips'.
base: ssdlite_mobilenet_v3
model:
  backbone: mobiledet_cpu
