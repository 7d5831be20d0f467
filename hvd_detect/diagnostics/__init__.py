"""Checks of a machine, a model or a dataset, and measurements of speed."""
