"""Runs a trained model on images, tiles and videos, and draws what it finds."""
