"""RetinaNet: a one-stage detector with anchors and a focal loss."""
