"""The scores themselves, from detections and ground truth. None of them needs TensorFlow."""
