"""Translates the jobs of the Object Detection API and TF-slim into our settings.

A job is translated before training begins, so training knows nothing of this package.
"""
