"""Checks of a dataset, for `check_data` and for the start of a run."""
