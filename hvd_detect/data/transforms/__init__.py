"""Augmentation. A transform is a pure function of its samples, its seed and its position."""
