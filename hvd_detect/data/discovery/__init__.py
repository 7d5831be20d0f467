"""Finds a dataset's splits, annotations and images from its path alone."""
