"""One-stage detectors with anchors: RetinaNet and SSD."""
