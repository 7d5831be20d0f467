"""Whole detectors that other libraries trained: by name, or as the files that those write."""
