"""Detectors. They know nothing of ranks or flags."""
