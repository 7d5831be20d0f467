"""The Object Detection API's and TF-slim's jobs, translated before training begins.

The rest of the package knows nothing of this one.
"""
