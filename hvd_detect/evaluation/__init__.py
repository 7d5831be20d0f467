"""Scores a model's predictions, and says where it fails."""
