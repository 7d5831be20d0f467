"""Detectors and classifiers. They know nothing of ranks or flags."""
