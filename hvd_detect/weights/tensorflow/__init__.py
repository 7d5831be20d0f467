"""Checkpoints of the Object Detection API and of TF-slim, as first weights."""
