"""SSD in all its forms, and EfficientDet."""
