"""Scores, from predictions gathered over the ranks."""
